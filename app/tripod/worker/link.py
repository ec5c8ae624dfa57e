"""A worker's connection to one front."""

import os
import socket
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tripod.processes.frames import pack, read
from tripod.worker.messages import Payload, Report, Work

_DO_NOT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)


class FrontLink:
    """Sending never waits, so a front that is frozen cannot hold up the device for the others."""

    def __init__(self, channel: socket.socket, arena: int | None) -> None:
        channel.setblocking(True)
        self._channel, self._arena = channel, arena
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "writer")
        self._backlog = 0
        # A batch may still use both after the front has gone.
        weakref.finalize(self, channel.close)
        if arena is not None:
            weakref.finalize(self, os.close, arena)

    def received(self) -> Iterator[Work]:
        """Until the front has gone."""
        with self._channel.makefile("rb") as file, suppress(EOFError, OSError):
            while True:
                yield read(file)

    def copy(self, payload: Payload, into: memoryview) -> None:
        if isinstance(payload, int):
            assert self._arena is not None
            os.preadv(self._arena, [into], payload)
        else:
            into[:] = payload

    def send(self, report: Report) -> None:
        data = memoryview(b"".join(pack(report)))
        with self._lock:
            if not self._backlog:
                with suppress(OSError):
                    data = data[self._channel.send(data, _DO_NOT_WAIT) :]
            if data:
                self._backlog += 1
                self._writer.submit(self._send_later, data)

    def _send_later(self, data: memoryview) -> None:
        with suppress(OSError):
            self._channel.sendall(data)
        with self._lock:
            self._backlog -= 1
