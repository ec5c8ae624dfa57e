"""The wire format. Both ends are this same installation.

A frame is its length and its number of parts, each part's length, then the parts. The first is a pickle. The others
are the bytes that were wrapped in `Bulk`, which so escape being copied into the pickle and out again.
"""

import os
import pickle
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

Bulk = pickle.PickleBuffer
"""Arrives as `bytes` in a child, and as a `memoryview` in the parent."""

Data = bytes | memoryview

_HEADER = struct.Struct("<QQ")


def pack(message: object) -> list[Data]:
    bulk: list[Data] = []

    def stays_inside(buffer: Bulk) -> bool:
        # Arrays offer their memory too, but would arrive read-only and unaligned.
        if not isinstance(memoryview(buffer).obj, Data):
            return True
        bulk.append(buffer.raw())
        return False

    parts = [pickle.dumps(message, protocol=5, buffer_callback=stays_inside), *bulk]
    sizes = [len(part) for part in parts]
    total = _HEADER.size + 8 * len(sizes) + sum(sizes)
    return [struct.pack(f"<QQ{len(sizes)}Q", total, len(sizes), *sizes), *parts]


def write(file: BinaryIO, parts: list[Data]) -> None:
    """Blocks until a packed message is sent. One call wakes the reader once, and `writev` needs no copy for that."""
    sent = os.writev(file.fileno(), parts) if hasattr(os, "writev") else 0
    if sent < sum(map(len, parts)):  # A signal cuts a write short.
        file.write(b"".join(parts)[sent:])
        file.flush()


def read(file: BinaryIO) -> Any:
    """Blocks for one message. Raises `EOFError` if the input ends first."""

    def exactly(size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise EOFError
        return data

    _, count = _HEADER.unpack(exactly(_HEADER.size))
    payload, *bulk = map(exactly, struct.unpack(f"<{count}Q", exactly(8 * count)))
    return pickle.loads(payload, buffers=bulk)


class Unpacker:
    """Finds the messages in bytes that arrive in any pieces, and joins the pieces of a frame only once."""

    def __init__(self) -> None:
        self._pieces: list[Data] = []
        self._missing = _HEADER.size

    def feed(self, data: bytes) -> Iterator[Any]:
        self._pieces.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            return
        view = memoryview(b"".join(self._pieces))
        while len(view) >= (needed := _HEADER.size) and len(view) >= (needed := _HEADER.unpack_from(view)[0]):
            count = _HEADER.unpack_from(view)[1]
            at, parts = _HEADER.size + 8 * count, []
            for size in struct.unpack_from(f"<{count}Q", view, _HEADER.size):
                parts.append(view[at : at + size])
                at += size
            view = view[at:]
            yield pickle.loads(parts[0], buffers=parts[1:])
        self._pieces, self._missing = [view] if view else [], needed - len(view)


class Bug(Exception):
    """An exception that the child did not expect, as text: its class may be from a library the parent must not load."""
