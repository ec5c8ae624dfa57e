"""NVIDIA cards as NVML reports them. Starts no CUDA context and needs no torch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pynvml

from tripod_backends import host
from tripod_backends.cuda.order import uuids_in_cuda
from tripod_backends.errors import Unavailable


@dataclass(frozen=True, slots=True, kw_only=True)
class Card:
    uuid: str
    name: str
    pci_address: str
    capability: tuple[int, int]
    driver: str
    total_bytes: int
    free_bytes: int
    host_memory: bool = False
    problem: str | None = None


@cache
def start_nvml() -> None:
    """Initialises NVML once for the process, since the sensors are read every second."""
    pynvml.nvmlInit()


@contextmanager
def nvml() -> Iterator[None]:
    try:
        start_nvml()
        yield
    except pynvml.NVMLError as error:
        raise Unavailable(_driver_problem(error)) from error


def _driver_problem(error: Any) -> str:
    if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
        return "no NVIDIA driver was found; install one, or start the container with --gpus all"
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return "the NVIDIA kernel module and its libraries are of different versions; reboot the host"
    return f"the NVIDIA driver failed ({error}); check nvidia-smi, and recreate the container if this is one"


def visible_cards() -> list[Card]:
    """Returns the cards that CUDA_VISIBLE_DEVICES leaves visible, in PCI order."""
    with nvml():
        cards: list[Card] = []
        failures = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                cards += _cards_of(pynvml.nvmlDeviceGetHandleByIndex(index))
            except pynvml.NVMLError as error:  # One card that fell off the bus must not hide the others.
                failures.append(error)
        if failures and not cards:
            raise failures[0]
    if not cards:
        raise Unavailable("the NVIDIA driver sees no card; check nvidia-smi")
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards.sort(key=lambda card: card.pci_address)
    if visible := _as_cuda_numbers(cards) if _numbering_differs(cards, mask) else masked(cards, mask):
        return visible
    raise Unavailable(f"CUDA_VISIBLE_DEVICES={mask!r} hides every card; unset it")


def _numbering_differs(cards: Sequence[Card], mask: str | None) -> bool:
    """Returns whether the numbers in CUDA_VISIBLE_DEVICES may not follow PCI order.

    CUDA numbers the fastest card first, by a guess of its own, and keeps PCI order only among cards of one kind.
    """
    numbered = any(entry.strip().isdecimal() for entry in (mask or "").split(","))
    unlike = len({(card.name, card.total_bytes) for card in cards}) > 1
    return numbered and unlike and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"


def _as_cuda_numbers(cards: Sequence[Card]) -> list[Card]:
    shown = uuids_in_cuda()
    return [card for card in cards if card.uuid.partition("-")[2] in shown]


def card_at(pci_address: str | None) -> Card | None:
    with suppress(Unavailable):
        return (
            next((card for card in visible_cards() if card.pci_address == pci_address), None) if pci_address else None
        )
    return None


def sensors(card: Card) -> dict[str, float]:
    """Returns the readings that NVML offers. Consumer cards have no ECC count, and a failing driver gives none."""
    readers: dict[str, Callable[[Any], float]] = {
        "utilisation_percent": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
        "temperature_celsius": _temperature,
        "ecc_errors": lambda handle: pynvml.nvmlDeviceGetTotalEccErrors(
            handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        ),
    }
    found = {}
    with suppress(Unavailable), nvml():
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        for name, read in readers.items():
            with suppress(pynvml.NVMLError):
                found[name] = read(handle)
    return found


def _temperature(handle: Any) -> float:
    """Reads a card's temperature with either NVML call. Older drivers have only the second, which CUDA 14 drops."""
    for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
        with suppress(AttributeError, pynvml.NVMLError):
            return float(getattr(pynvml, name)(handle, pynvml.NVML_TEMPERATURE_GPU))
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def masked(cards: Sequence[Card], mask: str | None) -> list[Card]:
    if mask is None:
        return list(cards)
    chosen: list[Card] = []
    for entry in (part.strip() for part in mask.split(",")):
        if entry.isdecimal():
            found = list(cards[int(entry) : int(entry) + 1])
        else:
            found = [card for card in cards if entry and card.uuid.startswith(entry)]
        if len(found) != 1:  # As in CUDA, a bad entry hides itself and all after it.
            break
        chosen += found
    return [card for card in cards if card in chosen]


def _cards_of(handle: Any) -> Iterator[Card]:
    """Yields the card itself, or each of its slices if MIG is on."""
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    slices = _mig_slices(handle)
    for part in slices or [handle]:
        card = Card(
            uuid=pynvml.nvmlDeviceGetUUID(part),
            name=pynvml.nvmlDeviceGetName(part),
            pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}",
            capability=(major, minor),
            driver=pynvml.nvmlSystemGetDriverVersion(),
            total_bytes=0,
            free_bytes=0,
        )
        if slices == []:
            remedy = "make one with nvidia-smi mig -cgi PROFILE -C, or turn MIG off"
            yield replace(card, problem=f"{card.name} is in MIG mode and shows no slice; {remedy}")
        else:
            yield _with_memory(card, part)


def _with_memory(card: Card, handle: Any) -> Card:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        # A GB10 has no memory of its own.
        return replace(card, total_bytes=host.total_bytes(), free_bytes=host.free_bytes(), host_memory=True)
    return replace(card, total_bytes=memory.total, free_bytes=memory.free)


def _mig_slices(handle: Any) -> list[Any] | None:
    """Returns the handles of a card's MIG slices, or None if MIG is off."""
    slices = None
    with suppress(pynvml.NVMLError):  # Most cards answer "not supported".
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            slices = []
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(pynvml.NVMLError):  # An empty slot.
                    slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    return slices


def cards_on_the_bus(devices: Path = Path("/sys/bus/pci/devices")) -> list[str]:
    """Returns the PCI addresses of NVIDIA display controllers, which Linux lists even without their driver."""
    found = []
    for entry in sorted(devices.glob("*")):
        with suppress(OSError):
            if (entry / "vendor").read_text().strip() == "0x10de" and (entry / "class").read_text().startswith("0x03"):
                found.append(entry.name.partition(".")[0])
    return found
