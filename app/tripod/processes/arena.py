"""The file in memory through which a front's decoders pass pixels to the workers, so that the front carries none.

The file has no name and is not in `/dev/shm`. Where there is no such file, or it is full, pixels travel in messages.
"""

import mmap
import os
from collections import defaultdict
from contextlib import suppress

# An arena that has grown past this gives its memory back whenever no slot is in use.
_KEPT_BYTES = 16 << 20


def create() -> int | None:
    with suppress(AttributeError, OSError):
        return os.memfd_create("tripod-pixels")
    return None


class Slot:
    """The place for one image in an arena. A slot is free once nothing refers to it, so keep it while it is in use."""

    __slots__ = ("_free", "offset", "place")

    def __init__(self, descriptor: int, offset: int, free: list[int]) -> None:
        self.offset, self._free = offset, free
        self.place = descriptor, offset
        """Where a decoder writes the image. It inherits the file under the same number."""

    def __del__(self) -> None:
        self._free.append(self.offset)


class Arena:
    """Divides a file in memory into slots. The slot freed last is used first, as it is still in the CPU's cache."""

    def __init__(self, descriptor: int | None, most_bytes: int) -> None:
        self.descriptor = descriptor
        self._most_bytes = most_bytes
        self._size_bytes = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, size_bytes: int) -> Slot | None:
        if self.descriptor is None:
            return None
        free = self._free[size_bytes]
        if not free:
            if self._size_bytes + size_bytes > self._most_bytes:
                return None
            free.append(self._size_bytes)
            self._size_bytes += size_bytes
        return Slot(self.descriptor, free.pop(), free)

    def trim(self) -> None:
        if self._size_bytes <= _KEPT_BYTES or self.descriptor is None:
            return
        if sum(size_bytes * len(free) for size_bytes, free in self._free.items()) == self._size_bytes:
            # The file keeps its size, since a worker that read beyond its end would crash.
            with suppress(OSError, ValueError), mmap.mmap(self.descriptor, 0) as pages:
                pages.madvise(mmap.MADV_REMOVE)
            self._free.clear()
            self._size_bytes = 0
