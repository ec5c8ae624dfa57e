"""A front's connection to one worker, and the images that it has sent there."""

import asyncio
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tripod.inference import traces
from tripod.inference.request import Request, Result
from tripod.processes.arena import Slot
from tripod.processes.channel import Channel
from tripod.processes.frames import Bulk, Data
from tripod.supervisor.routes import Placement
from tripod.worker.messages import Form, Report, Work


@dataclass(slots=True, kw_only=True, eq=False)
class Job:
    """One image on its way to a device. It is not sent if its future is done or cancelled."""

    number: int
    request_number: int
    request: Request
    form: Form
    data: Slot | Data
    future: asyncio.Future[Result | None]
    """Gets the result, or None if the image is a JPEG that must go to a decoder after all."""
    queued_at: float = field(default_factory=time.monotonic)
    placement: Placement | None = None
    cost_seconds: float = 0
    batch_size: int = 0
    """The size of the batch that the image is in, or 0 until that batch starts."""
    waited_seconds: float = 0
    largest_batch: int | None = None
    """The largest batch that the image may join. It is set once the image has been in a batch that failed."""
    strikes: int = 0
    trace: traces.Trace | None = field(default_factory=traces.CURRENT.get)

    def finish(self, result: Result | None) -> None:
        if not self.future.done():
            self.future.set_result(result)

    def end_attempt(self, *, batch_seconds: float | None = None, error: tuple[str, str] | None = None) -> None:
        """Add the image's time at its device to its request's trace, if there is one."""
        if self.trace:
            attempt = traces.Attempt(
                image=self.number,
                device=self.placement.device.id if self.placement else None,
                fallback=bool(self.placement and self.placement.fallback),
                queued_at=self.queued_at,
                batch_started=self.queued_at + self.waited_seconds if self.batch_size else None,
                batch_size=self.batch_size,
            )
            self.trace.add_attempt(attempt, batch_seconds=batch_seconds, error=error)


class WorkerLink(Channel[Work, Report]):
    """A front's connection to one worker. `jobs` holds the images that await a result there, by number.

    Images that are sent in one turn of the event loop go in one message, and so can share a batch. `heard` is called
    with each of the worker's reports, and with None when the connection has ended.
    """

    def __init__(self, connection: socket.socket, heard: Callable[["WorkerLink", Report | None], None]) -> None:
        super().__init__(connection)
        self.jobs: dict[int, Job] = {}
        self.outstanding_seconds = 0.0
        self._heard = heard
        self._unsent: list[int] = []
        self._abandoned: list[int] = []
        self._paused = self._flushing = False

    def submit(self, job: Job) -> None:
        self.jobs[job.number] = job
        self.outstanding_seconds += job.cost_seconds
        self._unsent.append(job.number)
        self._flush_soon()

    def pop(self, number: int) -> Job | None:
        if job := self.jobs.pop(number, None):
            self.outstanding_seconds = self.outstanding_seconds - job.cost_seconds if self.jobs else 0
        return job

    def abandon(self, request_number: int) -> None:
        if jobs := [job for job in self.jobs.values() if job.request_number == request_number]:
            for job in jobs:
                self.pop(job.number)
                job.end_attempt(error=traces.UNFINISHED)
            self._abandoned.append(request_number)
            self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        """Send the waiting images, unless the worker has stopped reading.

        Images that are abandoned during such a pause are then never buffered.
        """
        self._flushing = False
        if self._paused:
            return
        work: Work = [], self._abandoned
        for number in self._unsent:
            if job := self.jobs.get(number):
                batch_key = job.request_number, job.request.model.key, job.form, job.request.output, job.largest_batch
                work[0].append((number, batch_key, job.data.offset if isinstance(job.data, Slot) else Bulk(job.data)))
        self._unsent, self._abandoned = [], []
        if work[0] or work[1]:
            self.send(work)

    def connection_lost(self, exc: Exception | None) -> None:
        self._heard(self, None)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._flush_soon()

    def receive(self, message: Report) -> None:
        self._heard(self, message)
