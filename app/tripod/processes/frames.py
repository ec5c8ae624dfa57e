"""The wire format of the channel between processes. Both ends run this same installation.

A frame is its length and its number of parts, each part's length, then the parts. The first part is a pickle. The
others are the bytes that were wrapped in `Bulk`, which so escape being copied into the pickle and out again.
"""

import pickle
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

Data = bytes | memoryview

Bulk = pickle.PickleBuffer
# These wrap data in `Bulk`, and are typed as what arrives: `read` gives bytes, and an `Unpacker` gives memoryviews.
bulk_argument = cast(Callable[[Data], bytes], Bulk)
bulk_result = cast(Callable[[Data], memoryview], Bulk)

Call = tuple[int, str | None, str, tuple[object, ...], dict[str, object]]
"""A call's number, the thread that runs it, the method's dotted name, and its positional and keyword arguments."""

Answer = tuple[int, object, BaseException | None]
"""A call's number, and what the method returned or raised."""

_HEADER = struct.Struct("<QQ")


class Bug(Exception):
    """An unexpected exception in another process, as text: its class may be from a library that must not load here."""


def sendable(error: BaseException) -> BaseException:
    """Returns an error unchanged if it is one of Tripod's own, and otherwise as a `Bug`."""
    is_ours = type(error).__module__.partition(".")[0] in ("tripod", "tripod_backends")
    return error if is_ours else Bug(f"{type(error).__name__}: {error}")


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


def read(file: BinaryIO) -> Any:
    """Blocks until one message has been read from a file. Raises `EOFError` if the input ends first."""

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
