"""Decides which devices serve a model, and with how much memory. Pure functions."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from tripod.errors import UserError
from tripod.sizes import MemoryLimit
from tripod.supervisor.inventory import Inventory
from tripod_backends import Device, Limits, Unavailable, select_device
from tripod_backends.toolkit import backend_of, matching


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """The devices that the settings name for a model."""

    devices: tuple[str, ...]
    fallback: tuple[str, ...]

    def backends(self) -> set[str]:
        named = {backend_of(selector) for selector in (*self.devices, *self.fallback)}
        return named | {"cuda", "opencl", "cpu"} if "auto" in named else named


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    """The devices that were chosen for a model. A device with a `problem` is wanted but unavailable."""

    primary: tuple[Device, ...]
    fallback: tuple[Device, ...]
    auto: bool

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.primary + self.fallback

    def with_device(self, old_id: str, new: Device) -> "Choice":
        primary, fallback = (
            tuple(new if d.id == old_id else d for d in each) for each in (self.primary, self.fallback)
        )
        return replace(self, primary=primary, fallback=fallback)


def usual_batch(device: Device) -> int:
    return device.default_batch or (8 if device.kind == "cpu" else 16)


def choose(selection: Selection, inventory: Inventory) -> Choice:
    selectors = selection.devices or ("auto",)
    auto = "auto" in map(backend_of, selectors)
    named = [_named(selector, inventory) for selector in selectors if backend_of(selector) != "auto"]
    standby = [_named(selector, inventory) for selector in selection.fallback]
    primary = list(named)
    if auto and (gpus := _gpus(inventory)):
        primary += gpus
        standby = standby or [_named("cpu", inventory)]
    elif auto:
        primary.append(_named("cpu", inventory))
    primary = _distinct(primary)
    standby = [device for device in _distinct(standby) if device.id not in {other.id for other in primary}]
    if all(device.problem for device in standby):
        lacking = [device for device in (primary if all(d.problem for d in primary) else named) if device.problem]
        if lacking:
            reasons = ". ".join(f"{device.id} is unavailable: {device.problem}" for device in [*lacking, *standby])
            raise UserError(
                f"{reasons}. The devices here are: {inventory.listing()}. Name one with --device or --fallback"
            )
    return Choice(primary=tuple(primary), fallback=tuple(standby), auto=auto)


def _named(selector: str, inventory: Inventory) -> Device:
    backend = backend_of(selector)
    try:
        return select_device(selector, inventory.devices)
    except Unavailable as error:
        found = matching(selector, inventory.devices)
        if found and found[0].problem == str(error):
            return found[0]
        known = sorted({*inventory.absent, *(device.backend for device in inventory.devices)})
        if backend not in known:
            raise UserError(
                f"{selector} names no backend; the backends are {', '.join(known)}, "
                f"and the devices here are: {inventory.listing()}"
            ) from error
        problem = inventory.absent.get(backend, str(error))
        return Device(id=selector, backend=backend, name=selector, kind="gpu", total_bytes=0, problem=problem)


def _gpus(inventory: Inventory) -> list[Device]:
    """Returns the GPUs that `auto` takes, and those that it would have taken if they worked."""
    cuda = [device for device in inventory.devices if device.backend == "cuda"]
    if any(not device.problem for device in cuda):
        return cuda
    opencl = [device for device in inventory.devices if device.backend == "opencl" and device.kind == "gpu"]
    cards: dict[str, Device] = {}
    for device in sorted(opencl, key=lambda device: device.problem is not None):
        cards.setdefault(device.pci_address or device.id, device)
    return cuda + list(cards.values())


def _distinct(devices: Iterable[Device]) -> list[Device]:
    return list({device.id: device for device in devices}.values())


def _pool(device: Device) -> str:
    if device.uuid and device.uuid.startswith("MIG-"):  # Slices share their card's address, and not its memory.
        return device.uuid
    return "host" if device.host_memory else device.pci_address or device.id


def limits(choices: Collection[Choice], texts: Sequence[str], inventory: Inventory) -> dict[str, Limits]:
    """Returns each device's memory limits, by its id. Devices that draw on the same memory divide it."""
    devices = _distinct(device for each in choices for device in each.devices if not device.problem)
    primary = {device.id for each in choices for device in each.primary}
    sizes: dict[str, int] = {}
    # The more exactly a limit names its device, the later it is applied.
    for limit in sorted(map(MemoryLimit.parse, texts), key=lambda it: (bool(it.selector), ":" in (it.selector or ""))):
        if limit.selector is None:
            chosen = [device for device in devices if device.id in primary]
        else:
            chosen = matching(limit.selector, inventory.devices)
            if not chosen and backend_of(limit.selector) not in inventory.absent:
                raise UserError(
                    f"--memory-limit names {limit.selector}, but the devices here are: {inventory.listing()}"
                )
        sizes |= {device.id: limit.of(device.total_bytes) for device in chosen}
    found = {}
    for device in devices:
        sharing = [other for other in devices if _pool(other) == _pool(device)]
        size_bytes, asked_bytes = sizes.get(device.id), sum(sizes.get(other.id, 0) for other in sharing)
        if size_bytes and 0 < (total_bytes := max(other.total_bytes for other in sharing)) < asked_bytes:
            size_bytes = size_bytes * total_bytes // asked_bytes
        found[device.id] = Limits(memory_bytes=size_bytes, share=Limits().share / len(sharing))
    return found
