"""What the supervisor and a front may ask of each other, whether or not they share a process."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tripod.devices.routes import Routes, ServedModel
from tripod.devices.state import Phase
from tripod.worker.messages import Status
from tripod_backends import Device

Series = tuple[str, str, tuple[tuple[str, str], ...]]
"""A metric's name, one of its samples' names, and that sample's labels."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Tally:
    """What one front has counted, or several. `waiting` is images by model, now."""

    counts: Mapping[Series, float] = field(default_factory=dict)
    created: Mapping[Series, float] = field(default_factory=dict)
    waiting: Mapping[str, int] = field(default_factory=dict)

    def __add__(self, other: "Tally") -> "Tally":
        counts, created, waiting = dict(self.counts), dict(self.created), dict(self.waiting)
        for series, value in other.counts.items():
            counts[series] = counts.get(series, 0) + value
        for series, value in other.created.items():
            created[series] = min(created.get(series, value), value)
        for name, images in other.waiting.items():
            waiting[name] = waiting.get(name, 0) + images
        return Tally(counts=counts, created=created, waiting=waiting)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceSummary:
    """A wanted device, as the operator is shown it."""

    device: Device
    phase: Phase
    reason: str | None
    pid: int | None
    restarts: int
    status: Status | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Census:
    """The server as a whole, which no front knows by itself. `others` are the devices that no model wants."""

    devices: Sequence[DeviceSummary]
    others: Sequence[Device]
    tally: Tally
    fronts_replaced: int


class FrontHandle(Protocol):
    """A front, as the supervisor sees it. Calls take effect in the order in which they are made."""

    @property
    def arena_file(self) -> int | None: ...

    def attach(self, worker: int, channel: socket.socket) -> None:
        """Gives it its connection to a new worker."""

    def publish(self, routes: Routes) -> None: ...

    async def catch_up(self, retired: str | None) -> None:
        """Returns once it has the latest routes and no request for the `retired` key, or is dead."""

    async def tally(self) -> Tally: ...


class SupervisorHandle(Protocol):
    """The supervisor, as a front sees it. Each call raises only `RequestError`."""

    async def census(self) -> Census: ...

    async def available(self) -> list[str]:
        """The names that `load` would take."""

    async def load(self, name: str) -> ServedModel: ...

    async def unload(self, name: str) -> None: ...
