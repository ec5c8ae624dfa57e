"""Answers a parent's calls inside a child process. Run as `python -m tripod.processes.child MODULE:CLASS`."""

import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from tripod.processes import system
from tripod.processes.frames import Bug, pack, read, write


class _Server:
    """A call names a lane: one thread that takes its calls in order. Without a lane it runs on the reading thread."""

    def __init__(self, target: str) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        system.widen(self._output.fileno())
        # Whatever a library prints must not land among the frames.
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        module, _, name = target.partition(":")
        self._object = getattr(importlib.import_module(module), name)()
        self._lanes: dict[str, ThreadPoolExecutor] = {}
        self._lock = threading.Lock()

    def run(self) -> None:
        while True:
            try:
                number, lane, method, arguments = read(self._input)
            except EOFError:
                return
            self._dispatch(number, lane, partial(getattr(self._object, method), *arguments))
            del arguments

    def _dispatch(self, number: int, lane: str | None, call: Callable[[], Any]) -> None:
        if lane is None:
            self._answer(number, call)
            return
        if lane not in self._lanes:
            self._lanes[lane] = ThreadPoolExecutor(1, lane)
        self._lanes[lane].submit(self._answer, number, call)

    def _answer(self, number: int, call: Callable[[], Any]) -> None:
        try:
            frames = pack((number, call(), None))
        except BaseException as error:
            ours = type(error).__module__.partition(".")[0] in ("tripod", "tripod_backends")
            if not ours:
                with suppress(OSError):
                    traceback.print_exc()
            frames = pack((number, None, error if ours else Bug(f"{type(error).__name__}: {error}")))
        with self._lock:
            try:
                write(self._output, frames)
            except OSError:
                os._exit(0)


def main() -> None:
    # A terminal or systemd signals the whole group, but accepted work must finish: only the parent ends a child.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    system.die_with_parent()
    system.reuse_buffers()
    _Server(sys.argv[1]).run()
    os._exit(0)


if __name__ == "__main__":
    main()
