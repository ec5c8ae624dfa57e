"""Lists the host's devices. Each backend is asked in a process of its own, where a bad driver can do no harm."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tripod.processes.channel import ChildLost
from tripod.processes.frames import Bug
from tripod.processes.parent import Target, run_once
from tripod.supervisor.listing import Lister
from tripod_backends import BackendError, Device
from tripod_backends.toolkit import backend_names

_LISTER = Target[Lister]("tripod.supervisor.listing:Lister")
_SECONDS = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class Inventory:
    """The devices that were found. `absent` says, for each backend with no device, why it has none."""

    devices: tuple[Device, ...]
    absent: Mapping[str, str]

    def with_problem(self, device_id: str, problem: str) -> "Inventory":
        return replace(
            self, devices=tuple(replace(d, problem=problem) if d.id == device_id else d for d in self.devices)
        )

    def __or__(self, other: "Inventory") -> "Inventory":
        devices = sorted((*self.devices, *other.devices), key=lambda device: device.backend)
        return Inventory(devices=tuple(devices), absent={**self.absent, **other.absent})

    def listing(self) -> str:
        return ", ".join(f"{device.id} ({device.name})" for device in self.devices if not device.problem) or "none"


async def discover(backends: Collection[str] | None = None, *, idly: bool = False) -> Inventory:
    """Lists the devices of the named backends, or of all. `idly` uses only processor time that nothing else wants."""

    async def ask(backend: str) -> list[Device] | str:
        if backend == "cpu":  # It has no driver, so it needs no process.
            return Lister().devices(backend)
        try:
            found = await run_once(_LISTER, lambda lister: lister.devices(backend), seconds=_SECONDS, idly=idly)
            return found or f"{backend} sees no device"
        except BackendError as error:
            return str(error)
        except (ChildLost, Bug) as error:
            return f"listing {backend} devices failed ({error}); reinstall its driver"

    names = [name for name in backend_names() if backends is None or name in backends]
    answers = dict(zip(names, await asyncio.gather(*map(ask, names)), strict=True))
    return Inventory(
        devices=tuple(device for found in answers.values() if isinstance(found, list) for device in found),
        absent={name: found for name, found in answers.items() if isinstance(found, str)},
    )
