"""Lists OpenCL devices across all platforms, GPUs first."""

import ctypes
import os
from contextlib import suppress

import pyopencl as cl

from tripod_backends import host
from tripod_backends.errors import Unavailable
from tripod_backends.opencl.vendors import kind_of, language_version, name_of, raw_info
from tripod_backends.seam import Device

INSTALL_HINT = (
    "install your GPU's OpenCL driver (on Debian or Ubuntu: nvidia-opencl-icd, intel-opencl-icd or mesa-opencl-icd), "
    "or pocl-opencl-icd to run on the CPU"
)
_PCI_BUS_INFO_KHR = 0x410F


def inventory() -> dict[Device, cl.Device]:
    _set_pocl_threads()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise Unavailable(f"no OpenCL driver was found (PLATFORM_NOT_FOUND_KHR); {INSTALL_HINT}") from error
    found: list[cl.Device] = []
    for platform in platforms:
        with suppress(cl.Error):  # A driver without its hardware answers DEVICE_NOT_FOUND.
            found += platform.get_devices()
    if not found:
        names = ", ".join(platform.name for platform in platforms)
        raise Unavailable(f"the OpenCL drivers ({names}) see no device; {INSTALL_HINT}")
    found.sort(key=lambda device: (("gpu", "accelerator", "cpu").index(kind_of(device)), _shares_host_memory(device)))
    return {_describe(index, device): device for index, device in enumerate(found)}


def _set_pocl_threads() -> None:
    # PoCL starts a thread for every processor of the host, whatever the container's quota.
    names = "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"
    counts = {os.environ.setdefault(name, str(host.compute_threads())) for name in names}
    # Its threads sleep between launches, and often wake on one core. It can only pin thread n to processor n.
    allowed = host.affinity()
    if counts == {str(len(allowed))} and allowed == set(range(len(allowed))):
        os.environ.setdefault("POCL_AFFINITY", "1")


def _shares_host_memory(device: cl.Device) -> bool:
    with suppress(cl.Error):
        return kind_of(device) == "cpu" or bool(device.host_unified_memory)
    return False


def _describe(index: int, device: cl.Device) -> Device:
    shared, name = _shares_host_memory(device), name_of(device)
    problem = None
    if not (device.available and device.compiler_available):
        problem = f"{name} is offline or its driver has no compiler; reinstall the driver"
    elif (version := language_version(device)) < (1, 2):
        problem = (
            f"{device.platform.name} offers only OpenCL C {version[0]}.{version[1]} for {name}, and Tripod needs 1.2; "
            "for an AMD card, use ROCm, or Mesa 23.1 or newer with RUSTICL_ENABLE=radeonsi"
        )
    return Device(
        id=f"opencl:{index}",
        backend="opencl",
        name=name,
        kind=kind_of(device),
        total_bytes=min(device.global_mem_size, host.total_bytes()) if shared else device.global_mem_size,
        host_memory=shared,
        pci_address=_pci_address(device),
        problem=problem,
    )


def _pci_address(device: cl.Device) -> str | None:
    """Returns a device's PCI address, which shows when two drivers offer the same card."""
    with suppress(cl.Error, AttributeError, ValueError):
        if "cl_nv_device_attribute_query" in device.extensions:
            return f"{device.pci_domain_id_nv:04x}:{device.pci_bus_id_nv:02x}:{device.pci_slot_id_nv >> 3:02x}"
        if "cl_amd_device_attribute_query" in device.extensions:
            return f"0000:{device.topology_amd.bus & 0xFF:02x}:{device.topology_amd.device:02x}"
        if "cl_khr_pci_bus_info" in device.extensions:
            domain, bus, slot, _ = raw_info(device, _PCI_BUS_INFO_KHR, ctypes.c_uint32)
            return f"{domain:04x}:{bus:02x}:{slot:02x}"
    return None
