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
    """The device is given its first models, which share its memory fairly."""

    assignments: Sequence[Assignment]


@dataclass(frozen=True, slots=True)
class Assigned:
    """The device is given one more model, to load while the others go on answering."""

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
    """A model's devices have been compared. With `left_out`, the model is not to run here, for that reason."""

    key: str
    reference: Reference
    fallback: bool
    left_out: tuple[Literal["failed", "unused"], str] | None = None


@dataclass(frozen=True, slots=True)
class Stopped:
    """The device is no longer needed. Later events have no effect."""

    reason: str


@dataclass(frozen=True, slots=True)
class Opened:
    """A new worker has opened the device."""

    worker: int
    pid: int


@dataclass(frozen=True, slots=True)
class NotOpened:
    """A new worker could not open the device."""

    reason: str


@dataclass(frozen=True, slots=True)
class Lost:
    """The worker has gone. With a `memo`, a load broke it, and the next load can avoid the cause."""

    reason: str
    memo: LoadState | None = None


@dataclass(frozen=True, slots=True)
class LoadDone:
    """The model that was being loaded has passed the worker's own checks."""

    loaded: Loaded
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadRefused:
    """The model that was being loaded was refused, and the worker is unharmed."""

    reason: str
    short_bytes: int | None = None
    """Set if it was for want of memory."""


@dataclass(frozen=True, slots=True)
class UnloadDone:
    """The model that was being unloaded has given its memory back."""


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
    """Load a model in the worker. Answered by `LoadDone`, `LoadRefused` or `Lost`."""

    key: str
    load_request: LoadRequest
    seconds: float


@dataclass(frozen=True, slots=True)
class Unload:
    """Unload a model from the worker. Answered by `UnloadDone` or `Lost`."""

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
    """Write a line to the operator's log."""

    level: int
    text: str


Command = Open | Load | Unload | Check | Close | Log
