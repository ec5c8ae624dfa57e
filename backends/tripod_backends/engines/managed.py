"""Ties an engine's session to the adapter whose memory budget it uses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from tripod_backends.errors import InferenceFailed
from tripod_backends.model import Batch, Scores
from tripod_backends.seam import Session


class ManagedSession(Session):
    """Wraps a session for its adapter.

    It calls `on_close` once, and `on_failure` after a failed batch so that the adapter can test its device.
    """

    def __init__(
        self,
        inner: Session,
        *,
        on_close: Callable[[], None] = lambda: None,
        on_failure: Callable[[InferenceFailed], None] | None = None,
        closing_lock: AbstractContextManager[object] | None = None,
    ) -> None:
        self.max_batch, self.engine, self.precision = inner.max_batch, inner.engine, inner.precision
        self.in_flight, self.notes, self.memo = inner.in_flight, inner.notes, inner.memo
        self.jpeg_decoder = inner.jpeg_decoder
        self.variant, self.candidates = inner.variant, inner.candidates
        self._inner: Session | None = inner
        self._on_close = on_close
        self._on_failure = on_failure
        self._closing_lock = closing_lock or nullcontext()

    def run(self, batch: Batch) -> Scores:
        return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Scores]:
        if self._inner is None:
            raise InferenceFailed("this session is closed; load the model again")
        with self._watched():
            collect = self._inner.start(batch)

        def watched_collect() -> Scores:
            with self._watched():
                return collect()

        return watched_collect

    def input_buffer(self, shape: tuple[int, ...], dtype: type[np.uint8 | np.float32]) -> Batch:
        return self._inner.input_buffer(shape, dtype) if self._inner else np.empty(shape, dtype)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except InferenceFailed as error:
            if self._on_failure:
                self._on_failure(error)
            raise

    def close(self) -> None:
        if self._inner is not None:
            with self._closing_lock:
                self._inner.close()
                self._inner = None
                self._on_close()
