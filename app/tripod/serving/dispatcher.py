"""Feeds one device: takes what is waiting, with no timer, from each of its models in turn."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from tripod.errors import RequestError
from tripod.processes.frames import Bug
from tripod.processes.parent import ChildLost
from tripod.serving.jobs import Answer, Job
from tripod.serving.served import Placement
from tripod.serving.worker_client import WorkerClient
from tripod_backends import BackendError, DeviceLost, OutOfMemory

if TYPE_CHECKING:
    from tripod.serving.supervisor import Supervisor

log = logging.getLogger(__name__)

_FIRST_SQUEEZE_SECONDS = 5
_LONGEST_SQUEEZE_SECONDS = 300


class Dispatcher:
    def __init__(self, host: "Supervisor") -> None:
        self._host = host
        self._running: dict[asyncio.Task[None], Placement] = {}
        self._suspect_running = False
        self._waking = False
        self._turn = 0
        self.images = 0
        self.last_success = time.monotonic()

    def wake(self) -> None:
        """Waits for the end of this turn of the event loop, so that images queued together run together."""
        if not self._waking:
            self._waking = True
            asyncio.get_running_loop().call_soon(self._feed)

    def busy(self, placement: Placement | None = None) -> bool:
        return placement in self._running.values() if placement else bool(self._running)

    def _feed(self) -> None:
        self._waking = False
        child = self._host.child
        while child and not child.lost.done() and (found := self._next_batch()):
            placement, jobs = found
            self._suspect_running = jobs[0].largest_batch is not None
            self._running[asyncio.create_task(self._run(child, placement, jobs))] = placement

    def _next_batch(self) -> tuple[Placement, list[Job]] | None:
        placements = self._host.placements
        for step in range(1, len(placements) + 1):
            index = (self._turn + step) % len(placements)
            placement = placements[index]
            if not (placement.ready and placement.loaded):
                continue
            if len(self._running) >= placement.loaded.in_flight:
                if placement.model.queue.has(placement.accepts):
                    return None  # It keeps its turn, or a model with more batches in flight would never leave it room.
                continue
            jobs = placement.model.queue.take(placement.accepts, placement.max_batch)
            if jobs and self._running and (self._suspect_running or jobs[0].largest_batch is not None):
                placement.model.queue.put_back(jobs)  # Blame is fair only for a batch that ran by itself.
                return None
            if jobs:
                self._turn = index
                return placement, jobs
        return None

    async def _run(self, child: WorkerClient, placement: Placement, jobs: list[Job]) -> None:
        try:
            await self._attempt(child, placement, jobs)
        except (ChildLost, DeviceLost, OutOfMemory) as error:
            self._host.lose(child, str(error))
            self._retry(placement, jobs, str(error))
        finally:
            task = asyncio.current_task()
            assert task is not None
            del self._running[task]
            placement.model.stir()
            self._feed()

    async def _attempt(self, child: WorkerClient, placement: Placement, jobs: list[Job]) -> None:
        host, model = self._host, placement.model
        started = time.monotonic()
        images, top_ks = [job.data for job in jobs], [job.top_k for job in jobs]
        try:
            results = await child.run(model.key, images, top_ks, ready=jobs[0].ready, seconds=host.batch_seconds)
        except DeviceLost:
            raise
        except OutOfMemory:
            if len(jobs) == 1:
                raise  # A new worker starts with a new budget, from what is free then.
            self._squeeze(placement, len(jobs) // 2)
            log.warning(
                "%s ran out of memory; max_batch of %s is now %d", host.device.id, model.name, placement.max_batch
            )
            model.queue.put_back(jobs)
            return
        except (BackendError, Bug) as error:
            await self.probe(child, placement)
            if len(jobs) > 1:
                self._retry(placement, jobs, str(error))
            else:
                jobs[0].finish(
                    RequestError("inference_failed", f"{host.device.id} works but failed on this image: {error}")
                )
            return
        if any(result is None for result in results):
            await self.probe(child, placement)
        self.last_success = time.monotonic()
        self.images += len(jobs)
        host.failures = 0
        host.metrics.batch(placement, [started - job.queued_at for job in jobs], self.last_success - started)
        for job, result in zip(jobs, results, strict=True):
            job.finish(
                _not_finite(job, placement) if result is None else Answer(host.device.id, placement.fallback, result)
            )

    def _squeeze(self, placement: Placement, max_batch: int) -> None:
        """The shortage may be another job's, and pass. If it is back soon after a try, the next try waits longer."""
        now, pause = time.monotonic(), placement.squeeze_seconds
        if placement.loaded and placement.max_batch == placement.loaded.max_batch:
            again = now < placement.squeezed_until + pause
            placement.squeeze_seconds = min(2 * pause, _LONGEST_SQUEEZE_SECONDS) if again else _FIRST_SQUEEZE_SECONDS
        placement.max_batch = min(placement.max_batch, max_batch)
        placement.squeezed_until = now + placement.squeeze_seconds

    def restore_batches(self) -> None:
        for placement in self._host.placements:
            loaded = placement.loaded
            if loaded and placement.max_batch < loaded.max_batch and time.monotonic() > placement.squeezed_until:
                placement.max_batch = loaded.max_batch
                log.info(
                    "%s has batches of %d again on %s", placement.model.name, loaded.max_batch, self._host.device.id
                )

    async def probe(self, child: WorkerClient, placement: Placement) -> None:
        try:
            await child.probe(placement.model.key, seconds=self._host.batch_seconds)
        except (BackendError, Bug) as error:
            raise DeviceLost(str(error)) from error
        self.last_success = time.monotonic()

    def _retry(self, placement: Placement, jobs: list[Job], reason: str) -> None:
        for job in jobs:
            job.largest_batch = (len(jobs) + 1) // 2
            job.strikes += len(jobs) == 1
            if job.strikes >= 2:
                detail = f"this image stopped a worker twice while running alone ({reason}); do not send it again"
                job.finish(RequestError("inference_failed", detail))
        placement.model.queue.put_back(jobs)


def _not_finite(job: Job, placement: Placement) -> RequestError:
    cause = f"{placement.model.name} gave scores that are not finite"
    if job.ready:
        return RequestError("bad_request", f"{cause} for this tensor; scale it as the model expects")
    return RequestError("inference_failed", f"{cause} for this image; check its range, mean and std, or use fp32")
