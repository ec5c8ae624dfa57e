"""Notes when each stage of a traced request began and ended. `api/spans.py` turns the notes into spans.

Nothing here imports OpenTelemetry. For a request that is not traced, `CURRENT` holds None and nothing is noted.
"""

import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tripod.errors import RequestError

MOST_STAGES = 256
UNFINISHED = "unfinished", "the request ended first"
_NOTHING = nullcontext()


@dataclass(slots=True)
class Stage:
    """One stretch of a request's time, on the monotonic clock. `error` is a code and its detail."""

    name: str
    started: float
    ended: float
    attributes: dict[str, Any] = field(default_factory=dict)
    error: tuple[str, str] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """One image's time at one device, until its result, a failure, or the end of its request."""

    image: int
    """The number that the front gave to the image."""
    device: str | None
    """None if the image was waiting for any device to come back."""
    fallback: bool
    queued_at: float
    batch_started: float | None
    """None if the image was in no batch yet."""
    batch_size: int


class Trace:
    """The stages of one traced request. Only the first `MOST_STAGES` are kept, and `dropped` counts the others."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.dropped = 0
        self.retries = 0
        """The most times that any one image was sent to a device again."""
        self.devices: dict[str, bool] = {}
        """The devices that answered, and whether each was a fallback."""
        self._shared: dict[Hashable, Stage] = {}
        self._failures: dict[int, tuple[int, float]] = {}

    def add(self, stage: Stage) -> bool:
        """Keep a stage if there is room. Returns whether there was."""
        if has_room := len(self.stages) < MOST_STAGES:
            self.stages.append(stage)
        self.dropped += not has_room
        return has_room

    def add_attempt(
        self, attempt: Attempt, *, batch_seconds: float | None = None, error: tuple[str, str] | None = None
    ) -> None:
        """Note an image's wait in a device's queue and its batch, which succeeded if `batch_seconds` is given."""
        now, started = time.monotonic(), attempt.batch_started
        retry, queued_at = self._failures.get(attempt.image, (0, attempt.queued_at))
        self.retries = max(self.retries, retry)
        if error:
            self._failures[attempt.image] = retry + 1, now
        elif attempt.device:
            self.devices[attempt.device] = attempt.fallback
        where: dict[str, Any] = {"tripod.device": attempt.device, "tripod.retry": retry}
        if started is None:
            self._share((attempt.device, retry), Stage("queue", queued_at, now, where, error))
            return
        ended = now if batch_seconds is None else started + batch_seconds
        batch = where | {"tripod.fallback": attempt.fallback, "tripod.batch.size": attempt.batch_size}
        # A front adds up this time from two others, so its last digits differ between the images of one batch.
        key = attempt.device, retry, round(started, 6)
        self._share(key, Stage("queue", min(queued_at, started), started, where))
        self._share(key, Stage("batch", started, ended, batch, error))

    def _share(self, key: Hashable, stage: Stage) -> None:
        """Keep one stage for all the request's images that have the same `key`, and count those images in it."""
        if kept := self._shared.get((stage.name, key)):
            kept.started, kept.ended = min(kept.started, stage.started), max(kept.ended, stage.ended)
            kept.attributes["tripod.images"] += 1
        elif self.add(stage):
            stage.attributes["tripod.images"] = 1
            self._shared[stage.name, key] = stage


CURRENT: ContextVar[Trace | None] = ContextVar("trace", default=None)
"""The trace of the request that the running task serves, if that request is traced."""


def stage(name: str) -> AbstractContextManager[None]:
    """Note a block as a stage of the current request, if that request is traced."""
    return _noted(trace, name) if (trace := CURRENT.get()) else _NOTHING


@contextmanager
def _noted(trace: Trace, name: str) -> Iterator[None]:
    started = time.monotonic()
    error: tuple[str, str] | None = None
    try:
        yield
    except RequestError as failure:
        error = failure.code, failure.detail
        raise
    except BaseException:
        error = UNFINISHED
        raise
    finally:
        trace.add(Stage(name, started, time.monotonic(), error=error))
