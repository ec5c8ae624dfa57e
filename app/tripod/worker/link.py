"""A worker's connection to one front."""

import mmap
import os
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tripod.processes.frames import Unpacker, pack
from tripod.worker.messages import Payload, Report, Work

_DO_NOT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)
_READ_BYTES, _SMALL_READ_BYTES = 1 << 20, 16 << 10


class FrontLink:
    """Sending never waits, so a front that is frozen cannot hold up the device for the others."""

    def __init__(self, channel: socket.socket, arena: int | None) -> None:
        channel.setblocking(True)
        self._channel, self._arena = channel, arena
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "writer")
        self._backlog = 0
        self._mapped = memoryview(b"")
        """The arena, as large as it was when it was last mapped. It never shrinks."""
        self._unpacker = Unpacker()
        self.has_gone = False
        self.can_wait = False
        """The front's last messages only named places in its arena, so the socket has room for many more."""
        # A batch may still use both after the front has gone.
        weakref.finalize(self, channel.close)
        if arena is not None:
            weakref.finalize(self, os.close, arena)

    def wait(self) -> None:
        """Block until the front has sent something, or has gone."""
        with suppress(OSError):
            self._channel.recv(1, socket.MSG_PEEK)

    def received(self) -> list[Work]:
        """The messages that have arrived, without waiting for more. One thread at a time may call this."""
        try:
            data = self._channel.recv(_SMALL_READ_BYTES if self.can_wait else _READ_BYTES, _DO_NOT_WAIT)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        messages: list[Work] = [*self._unpacker.feed(data)]
        self.has_gone = not data
        self.can_wait = (
            bool(messages)
            and len(data) < _SMALL_READ_BYTES
            and self._arena is not None
            and all(isinstance(payload, int) for images, _ in messages for _, _, payload in images)
        )
        return messages

    def copy(self, payload: Payload, into: memoryview) -> None:
        """Copy one image from the front's arena, or from its message, into its place in a batch."""
        if isinstance(payload, int):
            if (end := payload + len(into)) > len(self._mapped):
                assert self._arena is not None
                self._mapped = memoryview(mmap.mmap(self._arena, 0, access=mmap.ACCESS_READ))
            payload = self._mapped[payload:end]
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
