"""Describes a device from its driver's answers, which each vendor means differently."""

import ctypes
import re
import sys
from contextlib import suppress
from typing import Literal

import pyopencl as cl

from tripod_backends.opencl.launch import Dot, Traits

# The kernels index with 32-bit integers, and the smallest element is a byte.
_ADDRESSABLE_BYTES = 2**31 - 1
POCL = "Portable Computing Language"
"""The name of PoCL's platform."""
_INTEL = 0x8086
_INTEL_UNITS_IN_A_CORE = 16
_SUB_GROUP_SIZES_INTEL = 0x4108


def kind_of(device: cl.Device) -> Literal["gpu", "cpu", "accelerator"]:
    # Simulators claim every type at once, and are no GPU.
    if device.type & cl.device_type.CPU:
        return "cpu"
    return "gpu" if device.type & cl.device_type.GPU else "accelerator"


def name_of(device: cl.Device) -> str:
    """Returns a device's name. ROCm names only the architecture, such as gfx1100, so the board's name is added."""
    name = device.name.strip()
    with suppress(cl.Error):
        if _is_rocm(device) and (board := device.board_name_amd.strip()):
            return f"{board} ({name})"
    return name


def language_version(device: cl.Device) -> tuple[int, int]:
    found = re.search(r"(\d+)\.(\d+)", device.opencl_c_version)
    return (int(found[1]), int(found[2])) if found else (1, 0)


def reported_free_bytes(device: cl.Device) -> int | None:
    """Returns the free memory that the driver reports, or None. Only AMD's driver reports it, in KiB."""
    with suppress(cl.Error):
        if _is_rocm(device):
            reported: int | list[int] = device.global_free_memory_amd
            return (reported if isinstance(reported, int) else reported[0]) << 10
    return None


def raw_info(device: cl.Device, query: int, kind: type[ctypes.c_uint32 | ctypes.c_size_t]) -> list[int]:
    """Sends a query that pyopencl rejects straight to the OpenCL loader. Returns an empty list on failure."""
    values, size = (kind * 16)(), ctypes.c_size_t()
    with suppress(OSError, AttributeError):
        ask = ctypes.CDLL(sys.modules["pyopencl._cl"].__file__).clGetDeviceInfo
        room = ctypes.c_size_t(ctypes.sizeof(values))
        if ask(ctypes.c_void_p(device.int_ptr), query, room, values, ctypes.byref(size)) == 0:
            return list(values[: size.value // ctypes.sizeof(kind)])
    return []


def traits_of(device: cl.Device) -> Traits:
    is_cpu, native, extensions = kind_of(device) == "cpu", device.native_vector_width_float, device.extensions.split()
    widths = raw_info(device, _SUB_GROUP_SIZES_INTEL, ctypes.c_size_t) if "cl_intel_subgroups" in extensions else []
    return Traits(
        is_cpu=is_cpu,
        vector_width=native if is_cpu and native in (4, 8, 16) else 4,
        compute_units=_compute_units(device),
        # Only AVX-512 has been measured; AVX2 has half as many registers for the pairs.
        spare_adders=is_cpu and native == 16 and device.vendor == "AuthenticAMD",
        work_items=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        buffer_bytes=min(device.max_mem_alloc_size, _ADDRESSABLE_BYTES),
        # A CPU's is ordinary memory too, but there the GPUs' kernels run only to be checked.
        local_memory=is_cpu or device.local_mem_type == cl.device_local_mem_type.LOCAL,
        sub_groups="intel" if 16 in widths else "",
        sub_group_width=8 if 8 in widths else 16,
        half_arithmetic="cl_khr_fp16" in extensions,
        dot=_dot(device),
    )


def _is_rocm(device: cl.Device) -> bool:
    return "cl_amd_device_attribute_query" in device.extensions and kind_of(device) == "gpu"


def _architecture(device: cl.Device) -> str:
    """Returns ROCm's number for a card's architecture, such as 90a or 1030, or "" for other drivers."""
    found = re.match(r"gfx([0-9a-f]+)", device.name) if _is_rocm(device) else None
    return found[1] if found else ""


def _compute_units(device: cl.Device) -> int:
    """Returns a device's compute units. Intel counts execution units of 8 lanes, and ROCm counts RDNA's in pairs."""
    if kind_of(device) == "gpu" and device.vendor_id == _INTEL:
        return max(1, device.max_compute_units // _INTEL_UNITS_IN_A_CORE)
    return device.max_compute_units * (2 if len(_architecture(device)) == 4 else 1)


def _dot(device: cl.Device) -> Dot:
    extensions, architecture = device.extensions.split(), _architecture(device)
    if "cl_nv_device_attribute_query" in extensions:
        return "nvidia" if (device.compute_capability_major_nv, device.compute_capability_minor_nv) >= (6, 1) else ""
    if re.fullmatch(r"90[68a]|9[45].|101[12]|103.", architecture):
        return "amd"
    if re.fullmatch(r"1[12]..", architecture):
        return "amd_mixed"
    if "cl_arm_integer_dot_product_int8" in extensions:
        return "arm"
    return "khronos" if "cl_khr_integer_dot_product" in extensions else ""
