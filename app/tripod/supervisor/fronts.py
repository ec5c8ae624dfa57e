"""What the supervisor and a front may ask of each other, whether or not they share a process."""

import operator
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from tripod.models.words import Words
from tripod.supervisor.devices.state import Phase
from tripod.supervisor.routes import Routes, ServedModel
from tripod.worker.messages import Status
from tripod_backends import Device

K = TypeVar("K")
V = TypeVar("V")

Series = tuple[str, str, tuple[tuple[str, str], ...]]
"""A metric's name, one of its samples' names, and that sample's labels."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MetricsSnapshot:
    """A snapshot of the metrics of one front, or the sum of several. `waiting` is images by model, now.

    `statistics` are sums by model, version and field, and `latest` the time of each model and version's last request.
    """

    counts: Mapping[Series, float] = field(default_factory=dict)
    created: Mapping[Series, float] = field(default_factory=dict)
    waiting: Mapping[str, int] = field(default_factory=dict)
    statistics: Mapping[tuple[str, str, str], float] = field(default_factory=dict)
    latest: Mapping[tuple[str, str], float] = field(default_factory=dict)

    def __add__(self, other: "MetricsSnapshot") -> "MetricsSnapshot":
        return MetricsSnapshot(
            counts=_merged(self.counts, other.counts, operator.add),
            created=_merged(self.created, other.created, min),
            waiting=_merged(self.waiting, other.waiting, operator.add),
            statistics=_merged(self.statistics, other.statistics, operator.add),
            latest=_merged(self.latest, other.latest, max),
        )


def _merged(first: Mapping[K, V], second: Mapping[K, V], both: Callable[[V, V], V]) -> dict[K, V]:
    return {**first, **{key: both(first[key], value) if key in first else value for key, value in second.items()}}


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
class ServerSnapshot:
    """The server as a whole, which no front knows by itself. `others` are the devices that no model wants."""

    devices: Sequence[DeviceSummary]
    others: Sequence[Device]
    metrics_snapshot: MetricsSnapshot
    fronts_replaced: int
    moves: Mapping[tuple[str, str, str], int]
    """Loads and evictions, by that word, model and version."""


class FrontHandle(Protocol):
    """A front, as the supervisor sees it. Calls take effect in the order in which they are made."""

    @property
    def arena_file(self) -> int | None: ...

    def attach(self, worker: int, channel: socket.socket) -> None:
        """Give the front its connection to a new worker."""

    def publish(self, routes: Routes) -> None: ...

    async def catch_up(self, retired: str | None) -> None:
        """Wait until the front has the latest routes and no request for the `retired` key, or has died."""

    async def metrics_snapshot(self) -> MetricsSnapshot: ...

    async def used_at(self) -> Mapping[str, float]:
        """Return when each model last had a request, by key: a time on the monotonic clock, or `BUSY`."""


class SupervisorHandle(Protocol):
    """The supervisor, as a front sees it. Each call raises only `RequestError`."""

    async def server_snapshot(self) -> ServerSnapshot: ...

    async def encode(self, words: Words, phrases: Sequence[str]) -> list[bytes]:
        """The unit vector of each phrase, in float32."""

    async def available(self) -> dict[str, list[str]]:
        """Return the names that `load` would take, each with its versions."""

    async def imported(self) -> list[ServedModel]:
        """Return the default version of each model that has been imported but is not in memory."""

    async def describe(self, name: str, version: str | None) -> ServedModel:
        """Describe one version of a model. It is imported if need be, but not loaded."""

    async def load_on_demand(self, name: str, version: str | None) -> None:
        """Wait until the published routes hold a version of a model, or say why they cannot."""

    async def load(self, name: str, version: str | None) -> ServedModel: ...

    async def unload(self, name: str) -> None: ...
