"""Runs the images that the fronts have sent, in batches, and sends each front its results."""

import queue
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tripod.worker import inputs
from tripod.worker.checks import still_right
from tripod.worker.link import FrontLink
from tripod.worker.messages import (
    BatchKey,
    BatchLimit,
    Broken,
    Finished,
    Loaded,
    LoadRequest,
    Notice,
    Outcome,
    Proven,
    Returned,
    Started,
)
from tripod.worker.queue import Batch, BatchSize, Job, Queue
from tripod.worker.scores import outcomes
from tripod_backends import BackendError, DeviceLost, OutOfMemory, Scores, Session

_IDLE_SECONDS = 3
# A turn waits for the running batches, and may then time an engine that is slower than the one in use.
_TRIAL_FACTOR = 2


@dataclass(frozen=True, slots=True)
class Resident:
    """A loaded model. Its session is loaded, run and closed on a `thread` of its own."""

    load_request: LoadRequest
    session: Session
    loaded: Loaded
    thread: ThreadPoolExecutor
    size: BatchSize


class Batcher:
    """Owns the device's queue of images, and starts its batches. Any thread may call these methods."""

    def __init__(self) -> None:
        self.residents: dict[str, Resident] = {}
        self.notices: queue.Queue[Notice] = queue.Queue()
        self.worked_seconds: dict[str, float] = {}
        """How long each model's batches have taken in all."""
        self._exclusive_since: float | None = None
        lock = threading.RLock()
        self._lock, self._reading = threading.Condition(lock), threading.Condition(lock)
        self._resting: set[FrontLink] = set()
        self._queue: Queue[FrontLink] = Queue()
        self._begun_at: dict[Batch[FrontLink], float] = {}
        self._collector = ThreadPoolExecutor(1, "collector")
        self._last_success = time.monotonic()
        self._proven = self._broken = False

    def add(self, key: str, resident: Resident) -> None:
        with self._lock:
            self.residents[key], self.worked_seconds[key] = resident, 0
            self._queue.add_model(key, resident.size, resident.loaded.in_flight)
            self._catch_up()

    def remove(self, key: str) -> Resident | None:
        """Takes a model out of service, and waits for its running batches to end."""
        with self._lock:
            _give_back(self._queue.remove_model(key), Returned((), "unloaded", ""))
            self._lock.wait_for(lambda: all(batch.key != key for batch in self._queue.running))
            self.worked_seconds.pop(key, None)
            return self.residents.pop(key, None)

    @contextmanager
    def exclusive(self) -> Iterator[Callable[[], bool]]:
        """Hold the device while no batch runs. Yields a function that tells whether images are waiting."""

        def images_wait() -> bool:
            with self._lock:
                return bool(len(self._queue))

        with self._lock:
            self._exclusive_since = time.monotonic()
            self._lock.wait_for(lambda: not self._queue.running)
        try:
            yield images_wait
        finally:
            with self._lock:
                self._exclusive_since = None
                self._schedule()

    def exchange(self, key: str, resident: Resident) -> None:
        """Give a model another session between two batches. The images that are waiting stay in the queue."""
        with self.exclusive(), self._lock:
            self.residents[key] = resident
            self._queue.set_in_flight(key, resident.loaded.in_flight)

    def serve(self, front: FrontLink) -> None:
        """Queue the images that a front sends, until the front disconnects.

        While the device could start nothing anyway, small messages are left in the socket and read together when a
        batch ends. Waking for each would cost more than all else that the worker does for an image.
        """
        while not front.has_gone:
            front.wait()
            with self._lock:
                self._take_in(front)
                self._schedule()
                if front.can_wait and self._queue.is_full:
                    self._resting.add(front)
                    self._reading.wait_for(lambda: front not in self._resting)

    def _take_in(self, front: FrontLink) -> None:
        try:
            for images, abandoned in front.received():
                for number, batch_key, payload in images:
                    if not self._queue.put(job := Job(front, number, BatchKey(*batch_key), payload)):
                        _give_back([job], Returned((), "unloaded", ""))
                if abandoned:
                    self._queue.drop(front, set(abandoned).__contains__)
        except Exception as error:
            front.has_gone, front.can_wait = True, False
            self.notices.put(Broken(f"it could not read from a front ({_described(error)})"))
        if front.has_gone:
            self._queue.drop(front, lambda _: True)

    def _catch_up(self) -> None:
        """Read what the resting fronts have sent, start what can be started, and wake the readers that are needed."""
        for front in self._resting:
            self._take_in(front)
        self._schedule()
        if awake := {front for front in self._resting if not (front.can_wait and self._queue.is_full)}:
            self._resting -= awake
            self._reading.notify_all()

    def check(self, key: str, batch_seconds: float) -> None:
        """Raises `DeviceLost` if a batch is overdue, or if an idle device no longer gives this model's known answer."""
        now = time.monotonic()
        with self._lock:
            if any(now - begun_at > batch_seconds for begun_at in self._begun_at.values()):
                raise DeviceLost(f"it gave no answer within {batch_seconds:g} s")
            if self._exclusive_since is not None:
                if now - self._exclusive_since > _TRIAL_FACTOR * batch_seconds:
                    raise DeviceLost(f"an engine that was being timed hung for {_TRIAL_FACTOR * batch_seconds:g} s")
                return
            for name, each in self.residents.items():
                if each.size.restore(now):
                    self.notices.put(BatchLimit(name, each.size.now))
            resident = self.residents.get(key)
            if not resident or self._queue.running or now - self._last_success < _IDLE_SECONDS:
                return
            probing = resident.thread.submit(self._probe, resident)
        probing.result()

    def _schedule(self) -> None:
        while not self._broken and self._exclusive_since is None and (batch := self._queue.take()):
            self._begun_at[batch] = time.monotonic()
            resident = self.residents[batch.key]
            resident.thread.submit(self._start, resident, batch)

    def _start(self, resident: Resident, batch: Batch[FrontLink]) -> None:
        jobs, started = batch.jobs, time.monotonic()
        for front, places in _by_front(jobs).items():
            front.send(Started([jobs[place].number for place in places], len(jobs), started))
        try:
            if batch.form == "jpeg":
                images = self._decode(resident, batch)
            else:
                images = inputs.gathered(batch, resident.load_request, resident.session)
            if not jobs:
                self._done(batch)
                return
            collect = resident.session.start(images)
        except BaseException as error:
            self._fail(resident, batch, error)
            return
        if resident.loaded.in_flight == 1:
            self._collect(resident, batch, collect, started)
        else:
            self._collector.submit(self._collect, resident, batch, collect, started)

    def _decode(self, resident: Resident, batch: Batch[FrontLink]) -> Any:
        """Decodes a batch's JPEGs on the device. Files that fail leave the batch, and go back to their fronts."""
        kept, images = inputs.decoded(batch, resident.load_request, resident.session)
        if len(kept) < len(batch.jobs):
            _give_back([job for job in batch.jobs if job not in kept], Returned((), "undecoded", ""))
            batch.jobs[:] = kept
        return images

    def _collect(
        self, resident: Resident, batch: Batch[FrontLink], collect: Callable[[], Scores], started: float
    ) -> None:
        try:
            found = outcomes(collect(), resident.load_request, [job.batch_key.output for job in batch.jobs])
        except BaseException as error:
            resident.thread.submit(self._fail, resident, batch, error)
            return
        if None in found:
            resident.thread.submit(self._finish_if_sound, resident, batch, found, started)
        else:
            self._finish(batch, found, started)

    def _finish_if_sound(
        self, resident: Resident, batch: Batch[FrontLink], found: list[Outcome], started: float
    ) -> None:
        """Finishes a batch with scores that are not finite, after a probe has shown that the device still works.

        Only after that probe can those scores be blamed on their images.
        """
        try:
            self._probe(resident)
        except DeviceLost as error:
            self._break(batch, str(error))
        else:
            self._finish(batch, found, started)

    def _finish(self, batch: Batch[FrontLink], found: list[Outcome], started: float) -> None:
        self._succeeded()
        jobs, seconds = batch.jobs, self._last_success - started
        self.worked_seconds[batch.key] += seconds
        for index, (front, places) in enumerate(_by_front(jobs).items()):
            numbers, theirs = [jobs[place].number for place in places], [found[place] for place in places]
            front.send(Finished(numbers, theirs, seconds, None if index else len(jobs)))
        self._done(batch)

    def _fail(self, resident: Resident, batch: Batch[FrontLink], error: BaseException) -> None:
        jobs, detail = batch.jobs, _described(error)
        # Where one image does not fit, a new worker starts with a new budget, from what is free then.
        if isinstance(error, DeviceLost) or (isinstance(error, OutOfMemory) and len(jobs) == 1):
            self._break(batch, detail)
            return
        if isinstance(error, OutOfMemory):
            with self._lock:
                resident.size.lower(len(jobs) // 2, time.monotonic())
                self.notices.put(BatchLimit(batch.key, resident.size.now))
        else:
            try:
                self._probe(resident)
            except DeviceLost as lost:
                self._break(batch, str(lost))
                return
        _give_back(jobs, Returned((), "memory" if isinstance(error, OutOfMemory) else "error", detail))
        self._done(batch)

    def _probe(self, resident: Resident) -> None:
        """Raises `DeviceLost` unless the model still gives the answer that it gave when it was loaded."""
        self._collector.submit(int).result()  # Batches in flight own the session's buffers.
        try:
            right = still_right(resident.session, resident.load_request.model, resident.loaded)
        except DeviceLost:
            raise
        except BaseException as error:
            raise DeviceLost(f"a probe failed: {_described(error)}") from error
        if not right:
            raise DeviceLost(f"a probe of {resident.load_request.model.name} gave wrong or non-finite scores")
        self._succeeded()

    def _succeeded(self) -> None:
        self._last_success = time.monotonic()
        if not self._proven:
            self._proven = True
            self.notices.put(Proven())

    def _break(self, batch: Batch[FrontLink], reason: str) -> None:
        self._broken = True
        for front in _by_front(batch.jobs):
            front.send(Broken(reason))
        self.notices.put(Broken(reason))

    def _done(self, batch: Batch[FrontLink]) -> None:
        with self._lock:
            self._queue.done(batch)
            del self._begun_at[batch]
            self._catch_up()
            self._lock.notify_all()


def _by_front(jobs: Sequence[Job[FrontLink]]) -> dict[FrontLink, list[int]]:
    places = defaultdict(list)
    for place, job in enumerate(jobs):
        places[job.front].append(place)
    return places


def _give_back(jobs: Sequence[Job[FrontLink]], report: Returned) -> None:
    for front, places in _by_front(jobs).items():
        front.send(report._replace(numbers=[jobs[place].number for place in places]))


def _described(error: BaseException) -> str:
    if isinstance(error, BackendError):
        return str(error)
    with suppress(OSError):
        traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"
