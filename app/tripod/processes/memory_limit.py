"""Bounds what a library may allocate while it reads an untrusted file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def limited_memory(more_bytes: int) -> Iterator[None]:
    """Make allocations fail once this process has grown by `more_bytes`. Only Linux enforces such a limit."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = psutil.Process().memory_info().data + more_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (min(each for each in (wanted, *before) if each >= 0), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
