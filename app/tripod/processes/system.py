"""What Linux offers a busy process. Each is optional, and does nothing where the call is absent."""

import ctypes
import os
import signal
import socket
import stat
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_F_SETPIPE_SZ = 1031
_CHANNEL_BYTES = 1 << 20
_MOST_OPEN_FILES = 1 << 16


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def die_with_parent() -> None:
    """Reaches a child that hangs too hard to see its input close."""
    if hasattr(signal, "SIGKILL"):
        _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)


def reuse_buffers() -> None:
    """glibc would otherwise hand image-sized buffers back to the kernel, and fault their pages in for every request."""
    _call("mallopt", _M_MMAP_THRESHOLD, 6 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 16 << 20)


def widen(descriptor: int) -> None:
    """Lets a few images into a pipe or socket at once, so that its writer need not be woken for each piece."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            with socket.socket(fileno=os.dup(descriptor)) as channel:
                channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHANNEL_BYTES)
        else:
            _call("fcntl", descriptor, _F_SETPIPE_SZ, _CHANNEL_BYTES)


def raise_open_files_limit() -> None:
    """Connections would otherwise use up a shell's 256 or 1,024, and leave none for a new worker's pipes."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
        if 0 <= soft < most:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def fill_standard_streams() -> None:
    """A socket would take the number of one that is closed, and get what children and libraries print."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def wait_your_turn() -> None:
    """Handing this process work then does not interrupt the process that hands it over."""
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
