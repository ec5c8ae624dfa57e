"""A worker's connection to one front."""

import mmap
import os
import socket
import weakref
from contextlib import suppress

from tripod.processes.blocking import DO_NOT_WAIT, BlockingChannel
from tripod.processes.frames import Unpacker
from tripod.worker.messages import Payload, Report, Work

_READ_BYTES, _SMALL_READ_BYTES = 1 << 20, 16 << 10


class FrontLink(BlockingChannel[Report]):
    """Reads one front's images and sends it reports. Sending never waits, so a frozen front holds up no other."""

    def __init__(self, connection: socket.socket, arena: int | None) -> None:
        super().__init__(connection, may_wait=False)
        self._arena = arena
        self._mapped = memoryview(b"")
        """The arena, as large as it was when it was last mapped. It never shrinks."""
        self._unpacker = Unpacker()
        self.has_gone = False
        self.can_wait = False
        """Whether the front's last messages only named places in its arena, so the socket has room for many more."""
        # A batch may still use the socket and the arena after the front has gone.
        weakref.finalize(self, connection.close)
        if arena is not None:
            weakref.finalize(self, os.close, arena)

    def wait(self) -> None:
        """Block until the front has sent something, or has gone."""
        with suppress(OSError):
            self._connection.recv(1, socket.MSG_PEEK)

    def received(self) -> list[Work]:
        """Return the messages that have arrived, without waiting for more. One thread at a time may call this."""
        try:
            data = self._connection.recv(_SMALL_READ_BYTES if self.can_wait else _READ_BYTES, DO_NOT_WAIT)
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
