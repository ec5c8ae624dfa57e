"""On the path of the servers that the faults stage starts. A signal makes a CUDA worker harm its own context."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

_HOARD_SECONDS = 4


def index_out_of_bounds():
    """A device-side assert, error 710, after which every call in the process fails."""
    import torch

    with suppress(RuntimeError):
        torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.long, device="cuda")]


def hoard_memory():
    """Takes all that the limit leaves, again and again, as the model's own buffers come free."""
    import torch

    held, until = [], time.monotonic() + _HOARD_SECONDS
    while time.monotonic() < until:
        for size_bytes in (256 << 20, 16 << 20, 2 << 20, 256 << 10):
            with suppress(torch.OutOfMemoryError):
                while time.monotonic() < until:
                    held.append(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))
        time.sleep(0.02)


if os.name == "posix" and sys.orig_argv[-1].endswith(":Worker"):
    signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=index_out_of_bounds).start())
    signal.signal(signal.SIGUSR2, lambda *_: threading.Thread(target=hoard_memory).start())
