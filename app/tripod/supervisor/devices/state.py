"""All that is known of one device. Only `decisions.decide` makes a new state from an old one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from tripod.models.prepare import Prepared
from tripod.supervisor.catalogue import Entry
from tripod.worker.messages import Loaded, Status
from tripod_backends import Device, Limits, LoadState

Phase = Literal["starting", "ready", "recovering", "failed", "unavailable", "unused"]
ModelPhase = Literal["loading", "ready", "failed", "unused"]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Deployment:
    """An imported model that is to be served. Its `key` differs from that of any model that replaces it."""

    key: str
    entry: Entry
    prepared: Prepared


@dataclass(frozen=True, slots=True)
class Reference:
    """The answers that a model's other devices must agree with."""

    device_id: str
    loaded: Loaded


@dataclass(frozen=True, slots=True, kw_only=True)
class Assignment:
    """One model on one device. `loaded` outlives a worker, so it also tells whether the model has ever worked here."""

    deployment: Deployment
    fallback: bool
    max_batch: int
    memo: LoadState
    phase: ModelPhase = "loading"
    reason: str | None = None
    loaded: Loaded | None = None
    reference: Reference | None = None
    load_seconds: float = 0
    crashes: int = 0
    wanted_batch: int = 0
    cramped: bool = False
    """Whether memory is what keeps its batches below `wanted_batch`."""
    sized_in_bytes: int = 0
    """The memory that it could have had when its adapter measured the batch size in `memo`."""
    short_bytes: int | None = None
    """Set while it is refused for want of memory: at least how much more it needs."""
    known: Loaded | None = None
    """Of its loads that passed every check, the one with the largest batches."""

    @property
    def name(self) -> str:
        return self.deployment.entry.name

    @property
    def least_bytes(self) -> int:
        """The least memory that the model could be loaded in, even at a lower precision."""
        return self.deployment.prepared.model.weight_bytes // 2

    @property
    def bytes_per_image(self) -> int:
        """An estimate of the memory that each image of the model's largest batch takes."""
        model = self.deployment.prepared.model
        measured = (self.loaded.size_bytes - model.weight_bytes) // self.loaded.max_batch if self.loaded else 0
        return max(1, model.activation_bytes_per_image, measured)

    def needs_sizing_again(self, free_bytes: int) -> bool:
        """Returns whether the batch size was measured in at most half of the memory that the model could have now."""
        if not (self.memo.tuned_batch and self.loaded and self.memo.tuned_batch < self.wanted_batch):
            return False
        return 0 < 2 * self.sized_in_bytes <= free_bytes + self.loaded.size_bytes

    def can_grow(self, free_bytes: int) -> bool:
        """Returns whether the batch has memory to double, or to reach the size that is wanted."""
        return 0 < min(self.max_batch, self.wanted_batch - self.max_batch) * self.bytes_per_image <= free_bytes


@dataclass(frozen=True, slots=True)
class LoadStep:
    """Loads a model; with `or_least`, at batch size 1 if it does not fit. A new worker's load is not `trusted`."""

    key: str
    max_batch: int
    or_least: bool = False
    trusted: bool = False


@dataclass(frozen=True, slots=True)
class UnloadStep:
    """The step that unloads a model, to give its memory back."""

    key: str


@dataclass(frozen=True, slots=True)
class GrowStep:
    """The step that loads a model again for larger batches, if the model fitted at all."""

    key: str
    max_batch: int


@dataclass(frozen=True, slots=True)
class ReviewStep:
    """The step after a new worker's first loads, which does those loads again if memory proved short."""

    loads: tuple[LoadStep, ...]


@dataclass(frozen=True, slots=True)
class FinishStep:
    """The last step of filling a new worker. `proven` are the models that had worked on this device before."""

    proven: tuple[str, ...]


Step = LoadStep | UnloadStep | GrowStep | ReviewStep | FinishStep


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceState:
    """One device. `worker` is its open worker's number, `step` what it is doing, and `agenda` what follows."""

    device: Device
    limits: Limits
    batch_seconds: float
    phase: Phase = "starting"
    reason: str | None = None
    started: bool = False
    """Whether it has been given its first models."""
    worker: int | None = None
    pid: int | None = None
    status: Status | None = None
    assignments: Mapping[str, Assignment] = field(default_factory=dict)
    step: LoadStep | UnloadStep | None = None
    agenda: tuple[Step, ...] = ()
    short_of_memory: bool = False
    restarts: int = 0
    failures: int = 0
    """Workers lost since the last batch that succeeded; sets the pause before the next."""
    attempts: int = 0
    """Workers in a row that did not become ready."""

    @property
    def free_bytes(self) -> int:
        return max(0, self.status.memory.limit_bytes - self.status.memory.used_bytes) if self.status else 0

    def with_model(self, key: str, **changes: Any) -> Self:
        """Returns the state with one assignment changed. A model that was withdrawn meanwhile stays withdrawn."""
        if key not in self.assignments:
            return self
        return replace(self, assignments={**self.assignments, key: replace(self.assignments[key], **changes)})

    def is_working_on(self, key: str) -> bool:
        """Returns whether the device still has a step to take for a model, now or once its lost worker is replaced."""
        if any(getattr(step, "key", None) == key for step in (self.step, *self.agenda)):
            return True
        return self.phase == "recovering" and key in self.assignments and self.assignments[key].phase != "failed"
