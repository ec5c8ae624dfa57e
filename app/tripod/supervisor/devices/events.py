"""What can happen to a device, and the commands that may be decided in return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tripod.supervisor.devices.state import Assignment, Reference
from tripod.worker.messages import BatchLimit, Loaded, LoadRequest, Proven, Retuned, Status
from tripod_backends import LoadState


@dataclass(frozen=True, slots=True)
class Wanted:
    """The first event: some model may run here."""


@dataclass(frozen=True, slots=True)
class Started:
    """Its first models, which share the memory fairly."""

    assignments: Sequence[Assignment]


@dataclass(frozen=True, slots=True)
class Assigned:
    """One more model, to be loaded while the others go on answering."""

    assignment: Assignment


@dataclass(frozen=True, slots=True)
class Resized:
    """A loaded model is to give memory up, or may have more. Its requests wait meanwhile."""

    key: str
    max_batch: int


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """No front uses this model any more."""

    key: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Compared:
    """What came of comparing a model's devices. With `left_out`, it is not to run here, for that reason."""

    key: str
    reference: Reference
    fallback: bool
    left_out: tuple[Literal["failed", "unused"], str] | None = None


@dataclass(frozen=True, slots=True)
class Stopped:
    """The last event that has any effect."""

    reason: str


@dataclass(frozen=True, slots=True)
class Opened:
    """A new worker has opened the device."""

    worker: int
    pid: int


@dataclass(frozen=True, slots=True)
class NotOpened:
    """A new worker could not."""

    reason: str


@dataclass(frozen=True, slots=True)
class Lost:
    """The open worker has gone. With a `memo`, a load spoilt it, and the next can do better."""

    reason: str
    memo: LoadState | None = None


@dataclass(frozen=True, slots=True)
class LoadDone:
    """The model that was being loaded has passed the worker's own checks."""

    loaded: Loaded
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadRefused:
    """It has not, and the worker is unharmed."""

    reason: str
    short_bytes: int | None = None
    """Set if it was for want of memory."""


@dataclass(frozen=True, slots=True)
class UnloadDone:
    """Its memory is free."""


@dataclass(frozen=True, slots=True)
class Tick:
    """A second has passed."""


Event = (Wanted | Started | Assigned | Resized | Withdrawn | Compared | Stopped) | (
    Opened | NotOpened | Lost | LoadDone | LoadRefused | UnloadDone | Tick | Status | Proven | BatchLimit | Retuned
)


@dataclass(frozen=True, slots=True)
class Open:
    """End any worker that there is, wait, and start a new one. Answered by `Opened` or `NotOpened`."""

    after_seconds: float


@dataclass(frozen=True, slots=True)
class Load:
    """Answered by `LoadDone`, `LoadRefused` or `Lost`."""

    key: str
    load_request: LoadRequest
    seconds: float


@dataclass(frozen=True, slots=True)
class Unload:
    """Answered by `UnloadDone` or `Lost`."""

    key: str
    seconds: float


@dataclass(frozen=True, slots=True)
class Check:
    """Have the worker look for a batch that is overdue and, if it is idle, probe that model. A failure is `Lost`."""

    key: str
    seconds: float


@dataclass(frozen=True, slots=True)
class Close:
    """End the worker for good."""


@dataclass(frozen=True, slots=True)
class Log:
    """Tell the operator."""

    level: int
    text: str


Command = Open | Load | Unload | Check | Close | Log
