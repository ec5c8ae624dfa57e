"""Placement on machines that this one is not."""

from dataclasses import replace

import pytest

from tripod import UserError
from tripod.supervisor.inventory import Inventory
from tripod.supervisor.plan import Selection, choose, limits
from tripod_backends import Device, Limits


def device(device_id, name="", kind="gpu", **more):
    return Device(id=device_id, backend=device_id.partition(":")[0], name=name, kind=kind, total_bytes=1000, **more)


CPU, POCL = device("cpu", kind="cpu", host_memory=True), device("opencl:3", "pthread", "cpu", host_memory=True)
CUDA = [device("cuda:0", uuid="GPU-aa", pci_address="1"), device("cuda:1", uuid="GPU-bb", pci_address="2")]
OPENCL = [
    device("opencl:0", "GeForce", pci_address="1"),
    *(device(f"opencl:{i}", "Radeon", pci_address="3") for i in (1, 2)),
]
EVERYTHING = [CPU, *CUDA, *OPENCL, POCL]


def planned(devices, wanted="auto", fallback=""):
    inventory = Inventory(devices=tuple(devices), absent={})
    return choose(Selection(devices=tuple(wanted.split()), fallback=tuple(fallback.split())), inventory), inventory


@pytest.mark.parametrize(
    ("devices", "wanted", "primary", "fallback"),
    [
        (EVERYTHING, "auto", "cuda:0 cuda:1", "cpu"),
        ([CPU, *OPENCL, POCL], "auto", "opencl:0 opencl:1", "cpu"),
        ([CPU, replace(CUDA[0], problem="no extra"), OPENCL[0]], "auto", "cuda:0 opencl:0", "cpu"),
        ([CPU, POCL], "auto", "cpu", ""),
        (EVERYTHING, "cuda:GPU-bb opencl:geforce", "cuda:1 opencl:0", ""),
        (EVERYTHING, "cuda cuda:0", "cuda:0", ""),
    ],
)
def test_routes(devices, wanted, primary, fallback):
    found, _ = planned(devices, wanted)
    assert ([each.id for each in found.primary], [each.id for each in found.fallback]) == (
        primary.split(),
        fallback.split(),
    )


def test_a_name_that_fits_two_devices_is_refused():
    with pytest.raises(UserError, match="opencl:1 and opencl:2"):
        planned(EVERYTHING, "opencl:radeon")


def test_shared_memory_is_budgeted_once():
    found, inventory = planned(EVERYTHING, "cuda:0 opencl:0 cuda:1 opencl:3", "cpu")
    shares = {name: each.share for name, each in limits([found], [], inventory).items()}
    assert shares == {"cuda:0": 0.4, "opencl:0": 0.4, "cuda:1": 0.8, "opencl:3": 0.4, "cpu": 0.4}
    sizes = {name: each.memory_bytes for name, each in limits([found], ["cuda:1=100", "90%"], inventory).items()}
    assert sizes == {"cuda:0": 500, "opencl:0": 500, "cuda:1": 100, "opencl:3": 900, "cpu": Limits().memory_bytes}
