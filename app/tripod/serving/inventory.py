"""Which devices there are. Each backend is asked in a process of its own, where a bad driver can do no harm."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tripod.processes.frames import Bug
from tripod.processes.parent import ChildLost, call_once
from tripod.serving.worker import TARGET
from tripod_backends import BackendError, Device
from tripod_backends.registry import backend_names

_SECONDS = 60
_UNWANTED_SECONDS = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Inventory:
    """`absent` says, for each backend with no device, why it has none."""

    devices: tuple[Device, ...]
    absent: Mapping[str, str]

    def with_problem(self, device_id: str, problem: str) -> "Inventory":
        return replace(
            self, devices=tuple(replace(d, problem=problem) if d.id == device_id else d for d in self.devices)
        )

    def listing(self) -> str:
        return ", ".join(f"{device.id} ({device.name})" for device in self.devices if not device.problem) or "none"


async def discover(wanted: Collection[str] | None = None) -> Inventory:
    """A backend that is not `wanted` is given little time, so that its hung driver cannot hold the others up."""

    async def ask(backend: str) -> list[Device] | str:
        seconds = _SECONDS if wanted is None or backend in wanted else _UNWANTED_SECONDS
        try:
            return await call_once(TARGET, "devices", backend, seconds=seconds) or f"{backend} sees no device"
        except BackendError as error:
            return str(error)
        except (ChildLost, Bug) as error:
            return f"listing {backend} devices failed ({error}); reinstall its driver"

    names = backend_names()
    answers = dict(zip(names, await asyncio.gather(*map(ask, names)), strict=True))
    return Inventory(
        devices=tuple(device for found in answers.values() if isinstance(found, list) for device in found),
        absent={name: found for name, found in answers.items() if isinstance(found, str)},
    )
