"""A model's waiting images."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tripod.errors import RequestError
from tripod.serving.messages import Outcome

Pin = frozenset[str] | None
"""The ids of the devices that a request will accept, or None to leave the choice to the server."""


@dataclass(frozen=True, slots=True)
class Answer:
    device: str
    fallback: bool
    outcome: Outcome


@dataclass(slots=True, kw_only=True, eq=False)
class Job:
    """One image: pixels, or a `ready` tensor. A job whose future is done, or cancelled, is never run."""

    data: bytes | memoryview
    ready: bool
    top_k: int
    pin: Pin
    future: asyncio.Future[Answer | RequestError]
    queued_at: float = field(default_factory=time.monotonic)
    largest_batch: int | None = None
    """Set once the job has been in a batch that failed."""
    strikes: int = 0

    def finish(self, result: Answer | RequestError) -> None:
        if not self.future.done():
            self.future.set_result(result)


class JobQueue:
    """First in, first out, except that a job waiting for one device holds up no job for another."""

    def __init__(self) -> None:
        self._lines: dict[Pin, deque[Job]] = {}

    def __len__(self) -> int:
        return sum(not job.future.done() for line in self._lines.values() for job in line)

    def put(self, job: Job) -> None:
        line = self._lines.setdefault(job.pin, deque())
        while line and line[0].future.done():
            line.popleft()
        line.append(job)

    def put_back(self, jobs: Sequence[Job]) -> None:
        for job in reversed(jobs):
            self._lines[job.pin].appendleft(job)

    def take(self, accepts: Callable[[Pin], bool], most: int) -> list[Job]:
        lines = [line for pin, line in self._lines.items() if line and accepts(pin)]
        batch: list[Job] = []
        while len(batch) < most and (lines := [line for line in lines if line]):
            line = min(lines, key=lambda line: line[0].queued_at)
            job = line[0]
            if not job.future.done():
                # Suspects run apart from the rest, so that each failure narrows the search.
                if batch and (job.ready, job.largest_batch) != (batch[0].ready, batch[0].largest_batch):
                    break
                batch.append(job)
                most = min(most, job.largest_batch or most)
            line.popleft()
        return batch

    def refuse(self, reason_for: Callable[[Pin], RequestError | None]) -> None:
        for pin, line in self._lines.items():
            if line and (error := reason_for(pin)):
                while line:
                    line.popleft().finish(error)
