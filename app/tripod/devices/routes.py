"""What the supervisor publishes to the fronts: which models there are, and where each can run now."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tripod.devices.catalogue import Entry
from tripod.devices.state import DeviceState, ModelPhase, Phase
from tripod.errors import RequestError
from tripod.models.prepare import Prepared
from tripod.worker.messages import Loaded
from tripod_backends import Device
from tripod_backends.toolkit import matching

Pin = frozenset[str] | None
"""The ids of the devices that a request will accept, or None to leave the choice to the server."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """One model on one device."""

    device: Device
    device_phase: Phase
    device_reason: str | None
    worker: int | None
    phase: ModelPhase
    reason: str | None
    fallback: bool
    max_batch: int
    loaded: Loaded | None

    @property
    def ready(self) -> bool:
        return self.phase == "ready" and self.device_phase == "ready"

    @property
    def expected(self) -> bool:
        """Whether it is worth waiting for."""
        return self.phase in ("ready", "loading") and self.device_phase in ("ready", "recovering")

    @property
    def trouble(self) -> str:
        return f"{self.device.id}: {self.reason or self.device_reason or self.phase}"


def placement(state: DeviceState, key: str) -> Placement:
    model = state.assignments[key]
    return Placement(
        device=state.device,
        device_phase=state.phase,
        device_reason=state.reason,
        worker=state.worker,
        phase=model.phase,
        reason=model.reason,
        fallback=model.fallback,
        max_batch=model.max_batch,
        loaded=model.loaded,
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class ServedModel:
    """A model and its placements, at one moment. Its `key` tells it from its replacement."""

    key: str
    name: str
    entry: Entry
    prepared: Prepared
    placements: tuple[Placement, ...]

    @property
    def ready(self) -> bool:
        return any(each.ready for each in self.placements)

    @property
    def on_primary(self) -> bool:
        return any(each.ready and not each.fallback for each in self.placements)

    @property
    def answering(self) -> list[Placement]:
        """Those that take a request which names no device."""
        return [each for each in self.placements if each.ready and not (each.fallback and self.on_primary)]

    @property
    def failure(self) -> str:
        return f"{self.name} cannot run on {'; nor on '.join(p.trouble for p in self.placements if not p.ready)}"

    def pin(self, selector: str | None) -> Pin:
        if not selector or selector == "auto":
            return None
        devices = [each.device for each in self.placements if each.phase != "unused"]
        found = [device for device in devices if device.id == selector] or matching(selector, devices)
        if not found:
            ids = ", ".join(device.id for device in devices)
            raise RequestError("device_not_found", f"{self.name} is not on {selector!r}; its devices are {ids}")
        return frozenset(device.id for device in found)

    def unavailable(self, pin: Pin) -> RequestError | None:
        """The refusal, if no device is worth waiting for."""
        placements = [each for each in self.placements if pin is None or each.device.id in pin]
        if any(each.expected for each in placements):
            return None
        troubles = "; ".join(each.trouble for each in placements)
        return RequestError("no_device", f"no device can run {self.name} now ({troubles}); see /health and try again")


@dataclass(frozen=True, slots=True, kw_only=True)
class Routes:
    """`models` are by name. `by_key` also has those that were replaced or unloaded, and are finishing their work."""

    started: bool = False
    draining: bool = False
    models: Mapping[str, ServedModel] = field(default_factory=dict)
    by_key: Mapping[str, ServedModel] = field(default_factory=dict)
    workers: frozenset[int] = frozenset()

    def model(self, name: str | None) -> ServedModel:
        if not self.started:
            raise RequestError("no_device", "the server is still loading; wait until /health/ready answers 200")
        if name is not None and name in self.models:
            return self.models[name]
        names = ", ".join(self.models) or "none"
        if name or not self.models:
            raise RequestError("model_not_found", f"no model is called {name!r}; those served are: {names}")
        if len(self.models) > 1:
            raise RequestError("bad_request", f"several models are served; add ?model= with one of {names}")
        return next(iter(self.models.values()))
