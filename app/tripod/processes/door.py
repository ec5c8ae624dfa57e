"""Hands a socket, and open files, to a child that is running already. Nothing gets a name that others could reach."""

import errno
import os
import socket
import sys
from collections.abc import Sequence

Parcel = int | bytes
"""What the child needs to `receive` them. Parcels must be received in the order in which they were sent."""

_MOST_FILES = 8


class Door:
    """Passes descriptors from a parent to its child. The child must inherit `far_side`."""

    def __init__(self) -> None:
        self._near, self._far = socket.socketpair()
        self._near.setblocking(False)
        self.far_side = [] if sys.platform == "win32" else [self._far.fileno()]

    def send(self, pid: int, channel: socket.socket, files: Sequence[int]) -> Parcel:
        if sys.platform == "win32":
            return channel.share(pid)
        socket.send_fds(self._near, [b"."], [channel.fileno(), *files])
        return self.far_side[0]

    def close(self) -> None:
        self._near.close()
        self._far.close()


def receive(parcel: Parcel) -> tuple[socket.socket, list[int]]:
    if sys.platform == "win32":
        return socket.fromshare(parcel), []
    assert isinstance(parcel, int)
    os.set_inheritable(parcel, False)
    door = socket.socket(fileno=parcel)
    try:
        _, descriptors, flags, _ = socket.recv_fds(door, 1, _MOST_FILES)
    finally:
        door.detach()
    if flags & socket.MSG_CTRUNC or not descriptors:  # The system drops what does not fit, and reports no error.
        raise OSError(errno.EMFILE, "a connection could not be received; raise the limit on open files")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptors[0]), descriptors[1:]
