"""What the supervisor publishes to the fronts: which models there are, and where each can run now."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tripod.errors import RequestError
from tripod.models.prepare import Prepared
from tripod.supervisor.catalogue import Entry
from tripod.supervisor.devices.state import DeviceState, ModelPhase, Phase
from tripod.worker.messages import Loaded
from tripod_backends import Device
from tripod_backends.toolkit import matching

State = Literal["ready", "loading", "on_disk", "unavailable", "failed"]
_MOST_NAMES = 50

Pin = frozenset[str] | None
"""The ids of the devices that a request will accept, or None to leave the choice to the server."""


class UnknownModel(RequestError):
    """No model has the name that was asked for.

    The `names` that exist stay out of `detail`, because a client is told only of those that its key may use.
    """

    def __init__(self, detail: str, lead_in: str, names: Sequence[str]) -> None:
        super().__init__("model_not_found", detail)
        self.args, self.lead_in, self.names = (detail, lead_in, names), lead_in, names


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
        """Whether the model is ready on this device, or will be soon enough for a request to wait."""
        return self.phase in ("ready", "loading") and self.device_phase in ("ready", "recovering")

    @property
    def trouble(self) -> str:
        phase = self.device_phase if self.phase == "ready" else self.phase
        return f"{self.device.id}: {self.reason or self.device_reason or phase}"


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
    """A model and its placements, at one moment. Its `key` differs from that of any model that replaces it."""

    key: str
    name: str
    entry: Entry
    prepared: Prepared
    placements: tuple[Placement, ...]

    @property
    def version(self) -> str:
        return self.entry.version

    @property
    def ready(self) -> bool:
        return any(each.ready for each in self.placements)

    @property
    def has_failed(self) -> bool:
        """Whether the model has failed on every one of its devices."""
        return all(each.phase in ("failed", "unused") for each in self.placements)

    @property
    def on_primary(self) -> bool:
        return any(each.ready and not each.fallback for each in self.placements)

    @property
    def answering(self) -> list[Placement]:
        """The placements that take a request which names no device."""
        return [each for each in self.placements if each.ready and not (each.fallback and self.on_primary)]

    @property
    def failure(self) -> str:
        return f"{self.entry.title} cannot run on {'; nor on '.join(p.trouble for p in self.placements if not p.ready)}"

    def pin(self, selector: str | None) -> Pin:
        if not selector or selector == "auto":
            return None
        devices = [each.device for each in self.placements if each.phase != "unused"]
        found = [device for device in devices if device.id == selector] or matching(selector, devices)
        if not found:
            ids = ", ".join(device.id for device in devices)
            raise RequestError("device_not_found", f"{self.name} is not on {selector!r}; its devices are {ids}")
        return frozenset(device.id for device in found)

    def embedders(self, pin: Pin) -> Pin:
        """Returns the pinned devices on which the model gives an embedding. Raises if there are none."""
        if self.prepared.embedding is None:
            cause = (
                "it has no ONNX form" if self.prepared.metadata.no_onnx else "no features were found before its head"
            )
            raise RequestError(
                "bad_request",
                f"{self.name} gives no embedding, because {cause} or `embedding` is false; "
                'serve it as ONNX, and name the tensor with embedding = "TENSOR" in its settings',
            )
        lacking = {each.device.id for each in self.placements if each.loaded and not each.loaded.embeds}
        if not lacking:
            return pin
        if others := frozenset(pin or (each.device.id for each in self.placements)) - lacking:
            return others
        raise RequestError(
            "bad_request",
            f"{self.name} runs without its features on {', '.join(sorted(lacking))}, and so gives no embedding; "
            "use another device, or --engine onnxruntime"
            if self.entry.precision == "fp32"
            else f"{self.name} gives no embedding at {self.entry.precision} on {', '.join(sorted(lacking))}; "
            "use --precision fp32, and see the notes in /v1/models",
        )

    def unavailable(self, pin: Pin) -> RequestError | None:
        """Returns the error for a request if no device is worth waiting for, or else None."""
        placements = [each for each in self.placements if pin is None or each.device.id in pin]
        if any(each.expected for each in placements):
            return None
        troubles = "; ".join(each.trouble for each in placements)
        return RequestError("no_device", f"no device can run {self.name} now ({troubles}); see /health and try again")


@dataclass(frozen=True, slots=True, kw_only=True)
class VersionRoute:
    """One version. `key` is set while it is loaded, `reason` says why it is not ready, `failure` why it is broken."""

    name: str
    version: str
    key: str | None
    state: State
    reason: str | None
    failure: str | None
    on_primary: bool

    @property
    def answers(self) -> bool:
        """Whether the version can answer a request, if need be after it has been loaded."""
        return self.state in ("ready", "loading", "on_disk")


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelRoute:
    """One model's `versions`, lowest first. Unless the model has `numbered` folders, its only version is "1"."""

    default: VersionRoute
    versions: Mapping[str, VersionRoute]
    numbered: bool

    def version(self, asked: str | None) -> VersionRoute:
        """Returns the version that a request asks for. Clients say "1" when they do not know a model's versions."""
        if asked and asked in self.versions:
            return self.versions[asked]
        if not asked or asked == "1":
            return self.default
        raise RequestError(
            "model_not_found",
            f"{self.default.name} has no version {asked[:40]!r}; it has: {listing([*self.versions])}",
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Routes:
    """All that a front knows of the models.

    `by_key` has the loaded versions, and those that are finishing their requests before they are unloaded.
    `skipped` gives the reason why each of the folders' other entries is not served.
    """

    started: bool = False
    draining: bool = False
    models: Mapping[str, ModelRoute] = field(default_factory=dict)
    by_key: Mapping[str, ServedModel] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)
    workers: frozenset[int] = frozenset()

    def placed(self) -> list[ServedModel]:
        versions = (each for model in self.models.values() for each in model.versions.values())
        return [self.by_key[each.key] for each in versions if each.key]

    def only(self, names: Collection[str]) -> "Routes":
        """Returns these routes as they would be if no other models existed."""
        return replace(
            self,
            models={name: model for name, model in self.models.items() if name in names},
            by_key={key: model for key, model in self.by_key.items() if model.name in names},
            skipped={name: reason for name, reason in self.skipped.items() if name in names},
        )

    def model(self, name: str | None) -> ModelRoute:
        if not self.started:
            raise RequestError("no_device", "the server is still loading; wait until /health/ready answers 200")
        if name is not None and name in self.models:
            return self.models[name]
        if not name:  # A file that could not even be imported does not count beside one that is served.
            sound = [each for each in self.models.values() if each.default.key or each.default.state != "failed"]
            if len(found := sound or [*self.models.values()]) == 1:
                return found[0]
        if name and name in self.skipped:
            raise RequestError("model_not_found", f"{name} is not served: {self.skipped[name]}")
        names = [name for name, model in self.models.items() if model.default.answers]
        if name or not self.models:
            raise UnknownModel(f"no model is called {name!r}", "those served are", names)
        raise RequestError("bad_request", f"several models are served; add ?model= with one of {listing(names)}")

    def version(self, name: str | None, asked: str | None) -> VersionRoute:
        """Returns a version that is loaded, or that a request may load. Raises `RequestError` for any other."""
        route = self.model(name).version(asked)
        if route.state == "failed" and not route.key:
            again = "Once that is mended, send the server SIGHUP or load the model"
            raise RequestError("model_unavailable", f"{route.name} is not served: {route.reason}. {again}")
        return route


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return (", ".join(names[:_MOST_NAMES]) or "none") + more
