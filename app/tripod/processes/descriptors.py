"""Descriptor passing: gives a socket and open files to a running child, with no name that others could reach."""

import errno
import os
import socket
import sys
from collections.abc import Sequence

Handle = int | bytes
"""What a child needs to `receive` descriptors. Handles must be used in the order in which they were made."""

_MOST_FILES = 8


class DescriptorSender:
    """Passes descriptors from a parent to its child, which must be started with the files in `inherited`."""

    def __init__(self) -> None:
        self._near, self._far = socket.socketpair()
        self._near.setblocking(False)
        self.inherited = [] if sys.platform == "win32" else [self._far.fileno()]

    def send(self, pid: int, connection: socket.socket, files: Sequence[int]) -> Handle:
        if sys.platform == "win32":
            return connection.share(pid)
        socket.send_fds(self._near, [b"."], [connection.fileno(), *files])
        return self.inherited[0]

    def close(self) -> None:
        self._near.close()
        self._far.close()


def receive(handle: Handle) -> tuple[socket.socket, list[int]]:
    """Returns, in a child, the socket and the files that its parent has sent."""
    if sys.platform == "win32":
        return socket.fromshare(handle), []
    assert isinstance(handle, int)
    os.set_inheritable(handle, False)
    receiver = socket.socket(fileno=handle)
    try:
        _, descriptors, flags, _ = socket.recv_fds(receiver, 1, _MOST_FILES)
    finally:
        receiver.detach()
    if flags & socket.MSG_CTRUNC or not descriptors:  # The system drops what does not fit, and reports no error.
        raise OSError(errno.EMFILE, "a connection could not be received; raise the limit on open files")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptors[0]), descriptors[1:]
