"""Sends each image to the device with the least work outstanding, and sends again what a lost worker held."""

import asyncio
import socket
from collections import Counter
from collections.abc import Iterable

from tripod.errors import RequestError
from tripod.inference import traces
from tripod.inference.link import Job, WorkerLink
from tripod.inference.metrics import Metrics
from tripod.inference.request import Answer
from tripod.supervisor.routes import Pin, Placement, Routes, ServedModel
from tripod.worker.messages import Broken, Finished, Report, Returned, Started

_STRIKES = 2
_RESEND_SECONDS = 0.05


class Router:
    """Sends a front's images to the workers, and holds those that must wait for a device to come back."""

    def __init__(self, metrics: Metrics) -> None:
        self.routes = Routes()
        self._metrics = metrics
        self._links: dict[int | None, WorkerLink] = {}
        self._held: list[Job] = []

    def attach(self, worker: int, connection: socket.socket) -> None:
        self._links[worker] = WorkerLink(connection, self._heard)

    def publish(self, routes: Routes) -> None:
        self.routes = routes
        # A process that is stuck inside a driver can outlive its killing, and keep its end open.
        for link in [link for worker, link in self._links.items() if worker not in routes.workers]:
            self._lose(link, "its process ended")
        self._submit_held()

    def _submit_held(self) -> None:
        held, self._held = self._held, []
        self._submit_all(held)

    async def stop(self) -> None:
        links, self._links = [*self._links.values()], {}
        for link in links:
            link.abort()
            await link.closed()

    def waiting(self) -> Counter[str]:
        """Count the images that are in no batch yet, by model."""
        jobs = [*self._held, *(job for link in self._links.values() for job in link.jobs.values())]
        return Counter(job.request.model.name for job in jobs if not job.batch_size)

    def _usable(self, model: ServedModel, pin: Pin) -> list[Placement]:
        """Return the placements that can take an image now: the pinned ones, or else primaries before fallbacks.

        A front sees a worker's connection end before the supervisor can say so, and turns to the fallback at once.
        """
        live = [each for each in self.routes.by_key[model.key].placements if each.ready and each.worker in self._links]
        if pin is not None:
            return [each for each in live if each.device.id in pin]
        return [each for each in live if not each.fallback] or live

    def takes_jpegs(self, model: ServedModel, pin: Pin) -> bool:
        usable = self._usable(model, pin)
        return bool(usable) and all(each.loaded and each.loaded.decodes_jpegs for each in usable)

    def submit(self, job: Job) -> None:
        """Send an image to the least busy device, hold it until one is back, or fail it.

        An undecoded JPEG from a failed batch is handed back for a decoder, where it can harm no other image and gets an
        error that names the cause.
        """
        model, pin = job.request.model, job.request.pin
        job.batch_size = 0
        if job.form == "jpeg" and (job.largest_batch or not self.takes_jpegs(model, pin)):
            self._metrics.jpegs_returned.inc()
            job.finish(None)
        elif usable := self._usable(model, pin):
            job.placement = chosen = min(usable, key=self._load_of) if len(usable) > 1 else usable[0]
            job.cost_seconds = _cost_seconds(chosen)
            self._links[chosen.worker].submit(job)
        elif error := self.routes.by_key[model.key].unavailable(pin):
            job.finish(error)
        else:
            job.placement = None
            self._held.append(job)

    def abandon(self, request_number: int) -> None:
        for job in self._held:
            if job.request_number == request_number:
                job.end_attempt(error=traces.UNFINISHED)
        self._held = [job for job in self._held if job.request_number != request_number]
        for link in self._links.values():
            link.abandon(request_number)

    def _load_of(self, placement: Placement) -> tuple[float, float]:
        return self._links[placement.worker].outstanding_seconds, _cost_seconds(placement)

    def _submit_all(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if not job.future.done():
                self.submit(job)

    def _heard(self, link: WorkerLink, report: Report | None) -> None:
        match report:
            case Started(numbers, size, at):
                for number in numbers:
                    if job := link.jobs.get(number):
                        job.batch_size, job.waited_seconds = size, at - job.queued_at
            case Finished():
                self._finished(link, report)
            case Returned(numbers, cause, detail):
                jobs = [job for job in map(link.pop, numbers) if job]
                for job in jobs:
                    job.end_attempt(error=(f"returned_{cause}", detail))
                if cause == "unloaded":  # Routes that say so are on their way, or have overtaken this.
                    self._held += jobs
                    asyncio.get_running_loop().call_later(_RESEND_SECONDS, self._submit_held)
                    return
                for job in jobs if cause != "memory" else ():
                    _failed(job, detail)
                self._submit_all(jobs)
            case Broken(reason):
                self._lose(link, reason)
            case None:
                self._lose(link, "its process ended")

    def _finished(self, link: WorkerLink, report: Finished) -> None:
        done = [(job, found) for job, found in zip(map(link.pop, report.numbers), report.outcomes, strict=True) if job]
        if not done:
            return
        model, placement = done[0][0].request.model, done[0][0].placement
        assert placement is not None
        device_id, fallback = placement.device.id, placement.fallback
        self._metrics.answered(model.name, device_id, [job.waited_seconds for job, _ in done], fallback=fallback)
        if done[0][0].form == "jpeg":
            self._metrics.jpegs_decoded.inc(len(done))
        if report.size:
            self._metrics.batch(model.name, model.version, device_id, report.size, report.seconds)
        for job, found in done:
            job.end_attempt(batch_seconds=report.seconds)
            if found is None:
                job.finish(_not_finite(job))
            else:
                job.finish(Answer(device_id, fallback, found, job.waited_seconds, report.seconds))

    def _lose(self, link: WorkerLink, reason: str) -> None:
        self._links = {worker: other for worker, other in self._links.items() if other is not link}
        link.abort()
        jobs, link.jobs = [*link.jobs.values()], {}
        for job in jobs:
            job.end_attempt(error=("worker_lost", reason))
            if job.batch_size:
                _suspect(job, reason)
        self._submit_all(jobs)


def _cost_seconds(placement: Placement) -> float:
    return placement.loaded.seconds_per_image if placement.loaded else 0


def _halve(job: Job) -> None:
    """Halve the largest batch for an image whose batch failed, which narrows the search for the bad image."""
    job.largest_batch = (job.batch_size + 1) // 2


def _failed(job: Job, detail: str) -> None:
    _halve(job)
    if job.batch_size == 1 and job.placement and job.form != "jpeg":
        device_id = job.placement.device.id
        job.finish(RequestError("inference_failed", f"{device_id} works but failed on this image: {detail}"))


def _suspect(job: Job, reason: str) -> None:
    _halve(job)
    job.strikes += job.batch_size == 1
    if job.strikes >= _STRIKES:
        detail = f"this image stopped a worker twice while running alone ({reason}); do not send it again"
        job.finish(RequestError("inference_failed", detail))


def _not_finite(job: Job) -> RequestError:
    cause = f"{job.request.model.name} gave scores that are not finite"
    if job.form == "tensor":
        return RequestError("bad_request", f"{cause} for this tensor; scale it as the model expects")
    return RequestError("inference_failed", f"{cause} for this image; check its range, mean and std, or use fp32")
