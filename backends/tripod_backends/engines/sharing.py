"""Shares a CPU's threads between images."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ContextDecorator
from functools import partial

import numpy as np

from tripod_backends.engines.batches import check_batch
from tripod_backends.errors import InferenceFailed
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.seam import Session

Infer = Callable[[Batch], Scores]


def can_work_alone(model: Model, threads: int, max_batch: int) -> bool:
    return 1 < threads <= max_batch and not model.fixed_batch


class Sharing:
    """Divides a batch between threads.

    Threads take whole images when there are enough, and otherwise share each image's layers for the least latency.
    Threads that work alone never wait for each other, which matters while decoders take turns on the same cores. A
    thread that finishes early goes on to the next batch.
    """

    def __init__(self, threads: int, together: Infer, alone: Infer | None = None) -> None:
        self._threads, self._together, self._alone = threads, together, alone
        self.in_flight = 2 if alone else 1
        self._pool = ThreadPoolExecutor(threads)
        self._latest: list[Future[Scores]] = []

    def start(self, batch: Batch) -> Callable[[], Scores]:
        if not self._alone:
            return partial(self._together, batch)
        busy = sum(not part.done() for part in self._latest)
        keeps_all_busy = busy and busy + len(batch) >= self._threads
        whole = len(batch) if keeps_all_busy else len(batch) - len(batch) % self._threads
        pieces = np.array_split(batch[:whole], min(whole, self._threads)) if whole else []
        self._latest = parts = [self._pool.submit(self._alone, piece) for piece in pieces]

        def collect() -> Scores:
            wait(parts)  # Even after a failure, nothing of this batch is left running.
            scores = [part.result() for part in parts]
            return np.concatenate([*scores, self._together(batch[whole:])] if whole < len(batch) else scores)

        return collect

    def close(self) -> None:
        self._pool.shutdown()


class SharingSession(Session):
    """A session whose batches go through a `Sharing`. `translated` turns its engine's errors into Tripod's."""

    def __init__(
        self, model: Model, max_batch: int, sharing: Sharing, translated: Callable[..., ContextDecorator]
    ) -> None:
        self.max_batch, self.in_flight = max_batch, sharing.in_flight
        self._model, self._sharing, self._translated = model, sharing, translated

    def run(self, batch: Batch) -> Scores:
        return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Scores]:
        check_batch(self._model, batch, self.max_batch)
        return self._translated(f"running {self._model.name}", InferenceFailed)(self._sharing.start(batch))

    def close(self) -> None:
        self._sharing.close()
        del self._sharing
