"""The channel between two processes, as threads use it. Workers and decoders have no event loop."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

from tripod.processes.frames import Data, pack

DO_NOT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)

Sent = TypeVar("Sent")


class BlockingChannel(Generic[Sent]):
    """Sends messages over a socket, from any thread. Unless it `may_wait`, `send` returns even if nobody is reading."""

    def __init__(self, connection: socket.socket, *, may_wait: bool) -> None:
        connection.setblocking(True)
        self._connection, self._flags = connection, 0 if may_wait else DO_NOT_WAIT
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "writer")
        self._backlog = 0

    def send(self, message: Sent) -> None:
        """Sends a message in one system call, without a copy. A thread sends later whatever that call left over."""
        parts, sent_bytes = pack(message), 0
        with self._lock:
            if not self._backlog:
                with suppress(AttributeError, OSError):  # Windows has no `sendmsg`.
                    sent_bytes = self._connection.sendmsg(parts, (), self._flags)
            if sent_bytes < sum(map(len, parts)):
                self._backlog += 1
                self._writer.submit(self._send_rest, parts, sent_bytes)

    def _send_rest(self, parts: list[Data], sent_bytes: int) -> None:
        with suppress(OSError):
            self._connection.sendall(memoryview(b"".join(parts))[sent_bytes:])
        with self._lock:
            self._backlog -= 1
