"""Keeps the rest of the process away from CUDA while graphs are captured or destroyed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class CaptureLock:
    """A readers-writer lock: any number of threads use CUDA, or one captures alone. It is not reentrant."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._door = threading.Lock()
        self._users = 0

    @contextmanager
    def using(self) -> Iterator[None]:
        with self._door, self._changed:
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._changed:
                self._changed.wait_for(lambda: self._users == 0)
            yield


CAPTURE_LOCK = CaptureLock()
