"""Decides which images a device runs next.

There is no timer. Models take turns with a batch each, and within a batch requests take turns with an image each.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from tripod.worker.messages import BatchKey, Form, Payload

_FIRST_SQUEEZE_SECONDS = 5
_LONGEST_SQUEEZE_SECONDS = 300

Front = TypeVar("Front", bound=Hashable)


class Job(NamedTuple, Generic[Front]):
    """One image that waits for the device. `number` is the front's own number for the image."""

    front: Front
    number: int
    batch_key: BatchKey
    payload: Payload


@dataclass(frozen=True, slots=True, eq=False)
class Batch(Generic[Front]):
    """Images of one model and one form that run together.

    A `suspect` batch has the device to itself, so that a failure can only be its own.
    """

    key: str
    form: Form
    suspect: bool
    jobs: list[Job[Front]]


class BatchSize:
    """A model's current batch size, which falls when memory runs out.

    The shortage may be another program's and pass, so the full size is tried again later.
    """

    def __init__(self, full: int) -> None:
        self.now = self._full = full
        self._pause_seconds = self._until = 0.0

    def lower(self, size: int, time: float) -> None:
        """Lowers the batch size for a while. If memory ran out again soon after the last try, the wait is doubled."""
        if self.now == self._full:
            again = time < self._until + self._pause_seconds
            longer = min(2 * self._pause_seconds, _LONGEST_SQUEEZE_SECONDS)
            self._pause_seconds = longer if again else _FIRST_SQUEEZE_SECONDS
        self.now, self._until = min(self.now, size), time + self._pause_seconds

    def restore(self, time: float) -> bool:
        due = self.now < self._full and time > self._until
        if due:
            self.now = self._full
        return due


@dataclass(slots=True)
class _Model(Generic[Front]):
    """One model's waiting images, by front and batch key."""

    size: BatchSize
    in_flight: int
    by_key: OrderedDict[tuple[Front, BatchKey], deque[Job[Front]]] = field(default_factory=OrderedDict)


class Queue(Generic[Front]):
    """Holds the images that wait for one device, and the batches that run on it.

    The model or batch key at the head of its order has the next turn.
    """

    def __init__(self) -> None:
        self._models: OrderedDict[str, _Model[Front]] = OrderedDict()
        self.running: list[Batch[Front]] = []

    def __len__(self) -> int:
        return sum(len(jobs) for model in self._models.values() for jobs in model.by_key.values())

    @property
    def is_full(self) -> bool:
        """Whether no model could start another batch before one that is running ends."""
        return bool(self.running) and all(len(self.running) >= model.in_flight for model in self._models.values())

    def add_model(self, key: str, size: BatchSize, in_flight: int) -> None:
        self._models[key] = _Model(size, in_flight)

    def set_in_flight(self, key: str, in_flight: int) -> None:
        self._models[key].in_flight = in_flight

    def remove_model(self, key: str) -> list[Job[Front]]:
        """Removes a model, and returns the jobs that were waiting for it."""
        model = self._models.pop(key, None)
        return [job for jobs in model.by_key.values() for job in jobs] if model else []

    def put(self, job: Job[Front]) -> bool:
        """Queues a job. Returns False if its model is not loaded here."""
        if (model := self._models.get(job.batch_key.key)) is None:
            return False
        model.by_key.setdefault((job.front, job.batch_key), deque()).append(job)
        return True

    def drop(self, front: Front, abandoned: Callable[[int], bool]) -> None:
        """Drops one front's waiting images, for each request for which `abandoned` is true."""
        for model in self._models.values():
            for name in [name for name in model.by_key if name[0] == front and abandoned(name[1].request)]:
                del model.by_key[name]

    def take(self) -> Batch[Front] | None:
        """Returns the next batch to run, or None if none may start now.

        A model that must wait keeps its turn; otherwise a model with more batches in flight could keep it waiting for
        ever.
        """
        for key, model in self._models.items():
            if model.by_key:
                _, first = next(iter(model.by_key))
                suspect = first.largest_batch is not None
                if len(self.running) >= model.in_flight or (self.running and (suspect or self.running[0].suspect)):
                    return None
                self._models.move_to_end(key)
                self.running.append(Batch(key, first.form, suspect, _fill(model, first)))
                return self.running[-1]
        return None

    def done(self, batch: Batch[Front]) -> None:
        self.running.remove(batch)


def _fill(model: _Model[Front], first: BatchKey) -> list[Job[Front]]:
    most = min(model.size.now, first.largest_batch or model.size.now)
    turns = deque(
        name for name in model.by_key if name[1].form == first.form and name[1].largest_batch == first.largest_batch
    )
    jobs: list[Job[Front]] = []
    while turns and len(jobs) < most:
        waiting = model.by_key[name := turns.popleft()]
        jobs.append(waiting.popleft())
        if waiting:
            turns.append(name)
            model.by_key.move_to_end(name)
        else:
            del model.by_key[name]
    return jobs
