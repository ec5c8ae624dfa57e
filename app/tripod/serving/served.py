"""A model as it is being served, and its place on each device."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from tripod.errors import RequestError
from tripod.models.prepare import Prepared
from tripod.serving.catalogue import Entry
from tripod.serving.jobs import Job, JobQueue, Pin
from tripod.serving.messages import Loaded, Order
from tripod_backends.memo import Memo
from tripod_backends.selection import matching
from tripod_backends.tolerance import relative_difference

if TYPE_CHECKING:
    from tripod.serving.supervisor import Supervisor

_generations = itertools.count()


@dataclass(slots=True, kw_only=True, eq=False)
class Placement:
    """`loaded` outlives a worker, so it also tells whether the model has ever worked on this device."""

    model: "ServedModel"
    host: "Supervisor"
    fallback: bool
    max_batch: int
    memo: Memo
    state: Literal["loading", "ready", "failed", "unused"] = "loading"
    reason: str | None = None
    loaded: Loaded | None = None
    load_seconds: float = 0
    crashes: int = 0
    squeeze_seconds: float = 0
    squeezed_until: float = 0
    """When `max_batch`, lowered for want of memory, goes back to what was loaded."""

    @property
    def ready(self) -> bool:
        return self.state == "ready" and self.host.state == "ready"

    @property
    def hopeful(self) -> bool:
        """Whether it is worth waiting for."""
        return self.state in ("ready", "loading") and self.host.state in ("ready", "recovering")

    @property
    def trouble(self) -> str:
        return f"{self.host.device.id}: {self.reason or self.host.reason or self.state}"

    def accepts(self, pin: Pin) -> bool:
        if pin is not None:
            return self.host.device.id in pin
        return not (self.fallback and self.model.on_primary)

    def order(self, max_batch: int, batch_seconds: float) -> Order:
        prepared = self.model.prepared
        return Order(
            model=replace(prepared.model, max_batch=max_batch, precision=self.model.entry.precision, memo=self.memo),
            activation=prepared.activation,
            label_offset=prepared.label_offset,
            longest_seconds=batch_seconds / 3,
            fp32_if_lacking=self.fallback,
        )


class ServedModel:
    def __init__(self, entry: Entry, prepared: Prepared) -> None:
        self.entry = entry
        self.name = entry.name
        self.prepared = prepared
        self.key = f"{entry.name}#{next(_generations)}"
        """Tells a model from its replacement inside a worker."""
        self.placements: list[Placement] = []
        self.queue = JobQueue()
        self.reference: tuple[str, Loaded] | None = None
        self._users = 0
        self.idle = asyncio.Event()
        self.idle.set()

    @property
    def ready(self) -> bool:
        return any(placement.ready for placement in self.placements)

    @property
    def on_primary(self) -> bool:
        return any(placement.ready and not placement.fallback for placement in self.placements)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        self.idle.clear()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self.idle.set()

    def pin(self, selector: str | None) -> Pin:
        if not selector or selector == "auto":
            return None
        devices = [placement.host.device for placement in self.placements if placement.state != "unused"]
        found = [device for device in devices if device.id == selector] or matching(selector, devices)
        if not found:
            ids = ", ".join(device.id for device in devices)
            raise RequestError("device_not_found", f"{self.name} is not on {selector!r}; its devices are {ids}")
        return frozenset(device.id for device in found)

    def hopeless(self, pin: Pin) -> RequestError | None:
        placements = [each for each in self.placements if pin is None or each.host.device.id in pin]
        if any(placement.hopeful for placement in placements):
            return None
        troubles = "; ".join(placement.trouble for placement in placements)
        return RequestError("no_device", f"no device can run {self.name} now ({troubles}); see /health and try again")

    def submit(self, job: Job) -> None:
        self.queue.put(job)
        self.stir()

    def stir(self) -> None:
        """Called whenever the queue or a device's state has changed."""
        self.queue.refuse(self.hopeless)
        for placement in self.placements:
            if placement.ready:
                placement.host.dispatcher.wake()

    def disagreement(self, device_id: str, loaded: Loaded) -> str | None:
        if self.reference is None:
            return None
        other_id, expected = self.reference
        difference = relative_difference(loaded.sample, expected.sample)
        if difference <= max(loaded.tolerance, expected.tolerance):
            return None
        return (
            f"{self.name} gives scores on {device_id} that differ from those on {other_id} by {difference:.2g} of "
            "their size; export it again in eval mode, update the driver, or leave this device out"
        )
