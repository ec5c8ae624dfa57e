"""Numbers that all fronts share, so that each limit holds for the server as a whole.

Each front writes only its own row, so there is no lock for a dying one to keep. A front that wants something first
adds it and then reads the total: two that ask at once may both be refused, and are never both let past the limit.
"""

import mmap
import os
import tempfile
from enum import IntEnum


class Column(IntEnum):
    """What each front holds, and since when it has waited for memory to decode in."""

    REQUESTS = 0
    BYTES = 1
    OUTSIZE_BYTES = 2
    DECODE_BYTES = 3
    DECODE_WAITING_SINCE = 4
    LOAD_WAITERS = 5
    LOAD_WAITING_BYTES = 6


_ROW_BYTES = 8 * len(Column)


def create(rows: int) -> int:
    """Creates the file for the counters. On Linux it needs no folder, since a container may have none to write in."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("tripod-counters")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, rows * _ROW_BYTES)
    return descriptor


class SharedCounters:
    """One front's view of the counters of all fronts. A server's only front needs no file."""

    def __init__(self, descriptor: int | None = None, row: int = 0) -> None:
        memory = bytearray(_ROW_BYTES) if descriptor is None else mmap.mmap(descriptor, 0)
        numbers = memoryview(memory).cast("q")
        self.own = numbers[row * len(Column) : (row + 1) * len(Column)]
        self.columns = [numbers[column :: len(Column)] for column in Column]

    def total(self, column: Column) -> int:
        return sum(self.columns[column])

    def clear(self) -> None:
        """Sets this row to zero, which frees what a dead front held."""
        for column in Column:
            self.own[column] = 0
