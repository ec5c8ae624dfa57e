"""Settings of the operating system that help a busy process. Each is skipped on a system that lacks it."""

import ctypes
import os
import signal
import socket
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SOCKET_BYTES = 1 << 20
_MOST_OPEN_FILES = 1 << 16


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def die_with_parent() -> None:
    """Has Linux kill this process when its parent ends, even if it hangs too hard to see its socket close."""
    if hasattr(signal, "SIGKILL"):
        _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)


def reuse_buffers() -> None:
    """Makes glibc keep image-sized buffers, whose pages would otherwise be faulted in again for every request."""
    _call("mallopt", _M_MMAP_THRESHOLD, 6 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 16 << 20)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Returns connected sockets with room for a few images, so that a writer need not be woken for each piece."""
    pair = socket.socketpair()
    for end in pair:
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    return pair


def raise_open_files_limit() -> None:
    """Raises the limit on open files. Clients would use up a shell's 256 or 1,024, and leave none for a new worker."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
        if 0 <= soft < most:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def fill_standard_streams() -> None:
    """Opens any standard stream that is closed. A socket would otherwise take its number, and get what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def wait_your_turn() -> None:
    """Gives this process batch scheduling, so that waking it does not interrupt the process that sent it work."""
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
