"""What Linux offers a busy process. Each is optional, and does nothing where the call is absent."""

import ctypes
import os
import signal
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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


def wait_your_turn() -> None:
    """Handing this process work then does not interrupt the process that hands it over."""
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
