"""Finding NVIDIA cards, and saying why one cannot be used, on a faked NVML."""

import os
import uuid
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from tests.support.plugins import fake_cuda
from tripod_backends import Limits, Unavailable, host
from tripod_backends.cuda import advice
from tripod_backends.cuda.adapter import CudaAdapter
from tripod_backends.cuda.cards import Card, masked, sensors, visible_cards

CARD = Card(uuid="GPU-a", name="Card", pci_address="0", capability=(8, 6), driver="580.1", total_bytes=1, free_bytes=1)
CUDA_13 = advice.TorchBuild(version="2.14", cuda=(13, 0))


@pytest.mark.parametrize(
    ("changes", "torch", "mention"),
    [
        ({}, None, "pip install 'tripod-server[cuda]'"),
        ({}, advice.TorchBuild(version="2.13+cpu", cuda=None), "built without CUDA"),
        ({"driver": "550.1"}, CUDA_13, "'torch<2.11'"),
        ({"capability": (6, 1)}, CUDA_13, "'torch==2.7.*'"),
        ({"capability": (12, 0)}, advice.TorchBuild(version="2.7", cuda=(12, 6)), "too new"),
        ({"capability": (3, 5)}, CUDA_13, "--device opencl"),
    ],
)
def test_a_card_that_is_passed_over_gets_the_line_that_would_work(changes, torch, mention):
    assert advice.problem_with(CARD, CUDA_13) is None
    assert mention in advice.problem_with(replace(CARD, **changes), torch)


@pytest.mark.parametrize(("capability", "wanted"), [((8, 6), "-e .[cuda]\n"), ((3, 5), "")])
def test_make_run_installs_only_what_the_card_can_use(monkeypatch, capsys, capability, wanted):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fake_cuda.fake_nvml(monkeypatch, capability)
    advice.main()
    assert capsys.readouterr().out == wanted


@pytest.mark.parametrize(("mask", "visible"), [(None, "abc"), ("", ""), ("2,0", "ac"), ("GPU-b", "b"), ("0,9,1", "a")])
def test_the_mask_hides_cards_as_cuda_does(mask, visible):
    cards = [replace(CARD, uuid=f"GPU-{letter}") for letter in "abc"]
    assert "".join(card.uuid[-1] for card in masked(cards, mask)) == visible


@pytest.fixture
def nvml(monkeypatch):
    """Replaces one of NVML's calls."""
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    fake_cuda.fake_nvml(monkeypatch)
    return lambda name, answer: monkeypatch.setattr(pynvml, f"nvml{name}", answer)


def test_a_full_card_is_skipped(nvml):
    nvml("DeviceGetMemoryInfo", lambda _: SimpleNamespace(total=1 << 34, free=100 << 20))
    with pytest.raises(Unavailable, match="is full" if advice.installed_torch() else "cuda extra"):
        CudaAdapter.open("cuda", Limits())


def test_a_card_without_memory_of_its_own_has_the_hosts(nvml):
    nvml("DeviceGetMemoryInfo", fake_cuda.unsupported)
    (device,) = CudaAdapter.devices()
    assert (device.host_memory, device.total_bytes) == (True, host.total_bytes())
    assert visible_cards()[0].free_bytes > 0


def test_a_mig_card_is_its_slices_and_without_one_is_unusable(nvml):
    nvml("DeviceGetMigMode", lambda _: [pynvml.NVML_DEVICE_MIG_ENABLE] * 2)
    nvml("DeviceGetMaxMigDeviceCount", lambda _: 3)
    nvml("DeviceGetMigDeviceHandleByIndex", fake_cuda.unsupported)
    with pytest.raises(Unavailable, match="no slice; make one with nvidia-smi mig"):
        CudaAdapter.open("cuda", Limits())
    nvml("DeviceGetMigDeviceHandleByIndex", lambda _, index: index or fake_cuda.unsupported())
    nvml("DeviceGetUUID", lambda handle: f"MIG-{handle}")
    assert [(card.uuid, card.problem) for card in visible_cards()] == [("MIG-1", None), ("MIG-2", None)]


DRIVER = """
import ctypes, os

class Driver:
    # Its fastest card, and so its first, is the second on the bus.
    cards = [[2, 1][int(entry)] for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]

    def cuInit(self, flags):
        return int(os.environ.get("CUDA_STATUS", 0))

    def cuDeviceGetCount(self, count):
        count[0] = len(self.cards)

    def cuDeviceGet(self, device, index):
        device[0] = self.cards[index]

    def cuDeviceGetUuid_v2(self, found, device):
        found.raw = bytes([device.value] * 16)

load = ctypes.CDLL
ctypes.CDLL = lambda name, *more, **options: Driver() if name == "libcuda.so.1" else load(name, *more, **options)
"""


def test_numbers_in_the_mask_are_cudas_own(nvml, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DRIVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    nvml("DeviceGetCount", lambda: 2)
    nvml("DeviceGetHandleByIndex", lambda index: index + 1)
    nvml("DeviceGetPciInfo", lambda handle: SimpleNamespace(domain=0, bus=handle, device=0))
    nvml("DeviceGetUUID", lambda handle: f"GPU-{uuid.UUID(bytes=bytes([handle] * 16))}")
    assert [card.pci_address for card in visible_cards()] == ["0000:01:00"]
    nvml("DeviceGetName", lambda handle: {1: "slow", 2: "fast"}[handle])
    assert [card.name for card in visible_cards()] == ["fast"]
    monkeypatch.setenv("CUDA_STATUS", "803")
    with pytest.raises(Unavailable, match=r"CUDA error 803.*CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        visible_cards()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert [card.name for card in visible_cards()] == ["slow"]


def test_nvml_starts_once_and_either_temperature_call_will_do(nvml, monkeypatch):
    calls = []
    nvml("Init", lambda: calls.append("start"))
    nvml("Shutdown", lambda: calls.append("stop"))
    (card,) = visible_cards()
    monkeypatch.delattr(pynvml, "nvmlDeviceGetTemperature")
    assert sensors(card)["temperature_celsius"] == 55
    nvml("DeviceGetTemperatureV", fake_cuda.unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda *_: 60, raising=False)
    assert sensors(card)["temperature_celsius"] == 60
    assert calls == ["start"]
