"""Appends lines to the prediction log from a thread, so that a slow or full disk holds up no request."""

import asyncio
import logging
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tripod.errors import UserError

log = logging.getLogger(__name__)

MOST_WAITING_BYTES = 4 << 20
# Waking the thread for each line would take the interpreter from the requests as often.
_FLUSH_SECONDS = 0.1
_CLOSE_SECONDS = 2


class PredictionLog:
    """One front's writer for the prediction log. Several may append to one file, and each writes only whole lines.

    `on_dropped` is called, from any thread, with the number of lines that will never be written.
    """

    def __init__(self, path: Path, on_dropped: Callable[[int], None]) -> None:
        self._path, self._on_dropped = path, on_dropped
        self._file: int | None = None
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._should_reopen = self._should_close = self._is_failing = self._is_behind = False
        self._thread = threading.Thread(target=self._run, name="prediction log", daemon=True)
        self._thread.start()

    def append(self, line: bytes) -> None:
        """Queue a line that ends in a newline, or drop it if the disk has fallen too far behind."""
        with self._lock:
            if self._waiting_bytes < MOST_WAITING_BYTES:
                self._waiting.append(line)
                self._waiting_bytes += len(line)
                return
            was_behind, self._is_behind = self._is_behind, True
        self._on_dropped(1)
        if not was_behind:
            log.warning("Dropping lines of the prediction log, because %s is too slow; use a faster disk", self._path)

    def reopen(self) -> None:
        """Have the thread open the path again, as it must after the file was moved away."""
        self._should_reopen = True
        self._wake.set()

    async def close(self) -> None:
        """Write the lines that wait and close the file, giving up on a disk that does not answer."""
        self._should_close = True
        self._wake.set()
        await asyncio.to_thread(self._thread.join, _CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning("The last lines of the prediction log are lost, because %s does not answer", self._path)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(_FLUSH_SECONDS)
            self._wake.clear()
            is_last = self._should_close
            if self._should_reopen:
                self._should_reopen = False
                self._reopen()
            with self._lock:
                lines, self._waiting, self._waiting_bytes = self._waiting, [], 0
                self._is_behind &= bool(lines)  # So the warning comes once, until the thread has been idle.
            if lines:
                self._write(b"".join(lines))
        _close(self._file)

    def _reopen(self) -> None:
        try:
            old, self._file = self._file, _open(self._path)
        except OSError as error:
            log.error("The prediction log stays in its old file: %s", _cannot_open(self._path, error))
        else:
            _close(old)

    def _write(self, data: bytes) -> None:
        written = 0
        try:
            if self._file is None:
                self._file = _open(self._path)
            with _locked(self._file):
                try:
                    while written < len(data):
                        written += os.write(self._file, data[written:])
                except OSError:
                    _cut(self._file, written - (data.rfind(b"\n", 0, written) + 1))
                    raise
        except OSError as error:
            self._on_dropped(data.count(b"\n", written))
            if not self._is_failing:
                log.warning("Dropping lines of the prediction log: %s: %s; check its disk", self._path, error.strerror)
            self._is_failing = True
        else:
            if self._is_failing:
                log.info("The prediction log is being written again")
            self._is_failing = False


def check(path: Path) -> None:
    """Create the prediction log if need be, or raise `UserError`. Once a server has started, it only drops lines."""
    try:
        _close(_open(path))
    except OSError as error:
        raise UserError(_cannot_open(path, error)) from error


def _cannot_open(path: Path, error: OSError) -> str:
    return f"cannot open --prediction-log {path}: {error.strerror}; check its folder and permissions"


def _open(path: Path) -> int:
    # Opening a named pipe only for writing would wait for its reader.
    return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o640)


def _close(file: int | None) -> None:
    if file is not None:
        with suppress(OSError):
            os.close(file)


@contextmanager
def _locked(file: int) -> Iterator[None]:
    """Keep other fronts from writing, since a write may come in parts or have to be taken back."""
    if sys.platform == "win32":  # There, a server has only one front.
        yield
        return
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


def _cut(file: int, size_bytes: int) -> None:
    """Remove the part of a line that a full disk left at the end of the file."""
    if size_bytes and stat.S_ISREG((status := os.fstat(file)).st_mode):
        os.ftruncate(file, max(0, status.st_size - size_bytes))
