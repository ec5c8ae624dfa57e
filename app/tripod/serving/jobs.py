"""A model's waiting images."""

import asyncio
import heapq
import itertools
import time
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


@dataclass(slots=True, eq=False)
class Turns:
    """Shared by one request's images. Each has its turn in the round after the one before."""

    last_round: int = 0


@dataclass(slots=True, kw_only=True, eq=False)
class Job:
    """One image: pixels, or a `ready` tensor. A job whose future is done, or cancelled, is never run."""

    data: bytes | memoryview
    ready: bool
    top_k: int
    pin: Pin
    future: asyncio.Future[Answer | RequestError]
    turns: Turns
    place: tuple[int, int] = (0, 0)
    """Its round, and its number among all that the queue has had."""
    queued_at: float = field(default_factory=time.monotonic)
    largest_batch: int | None = None
    """Set once the job has been in a batch that failed."""
    strikes: int = 0

    def finish(self, result: Answer | RequestError) -> None:
        if not self.future.done():
            self.future.set_result(result)


_Line = list[tuple[tuple[int, int], Job]]
"""A heap of jobs by their places."""


class JobQueue:
    """Requests take turns, an image each. A job that waits for one device holds up no job for another."""

    def __init__(self) -> None:
        self._lines: dict[Pin, _Line] = {}
        self._round = 0
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return sum(not job.future.done() for line in self._lines.values() for _, job in line)

    def put(self, job: Job) -> None:
        job.turns.last_round = max(self._round, job.turns.last_round) + 1
        job.place = job.turns.last_round, next(self._numbers)
        self.put_back([job])

    def put_back(self, jobs: Sequence[Job]) -> None:
        """They keep their places."""
        for job in jobs:
            heapq.heappush(_alive(self._lines.setdefault(job.pin, [])), (job.place, job))

    def has(self, accepts: Callable[[Pin], bool]) -> bool:
        return any(_alive(line) and accepts(pin) for pin, line in self._lines.items())

    def take(self, accepts: Callable[[Pin], bool], most: int) -> list[Job]:
        lines = [line for pin, line in self._lines.items() if line and accepts(pin)]
        batch: list[Job] = []
        while len(batch) < most and (lines := [line for line in lines if _alive(line)]):
            line = min(lines, key=lambda line: line[0][0])
            job = line[0][1]
            # Suspects run apart from the rest, so that each failure narrows the search.
            if batch and (job.ready, job.largest_batch) != (batch[0].ready, batch[0].largest_batch):
                break
            batch.append(heapq.heappop(line)[1])
            most, self._round = min(most, job.largest_batch or most), max(self._round, job.place[0])
        return batch

    def refuse(self, reason_for: Callable[[Pin], RequestError | None]) -> None:
        for pin, line in self._lines.items():
            if line and (error := reason_for(pin)):
                while line:
                    line.pop()[1].finish(error)


def _alive(line: _Line) -> _Line:
    """The line, without the finished jobs at its head."""
    while line and line[0][1].future.done():
        heapq.heappop(line)
    return line
