"""Which frames and tiles of a file a request asks for, and what a decoder finds out about them before decoding."""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from tripod.errors import RequestError
from tripod.images.tiles import Tiles

Source = bytes | Path
"""A file's bytes, or the path of a video that a command or `Classifier` was given. No request can name a path."""

Combine = Literal["max", "mean"]

SEVERAL_FRAMES = "has several frames or pages, and only the first was used; ask for frames=all or every=SECONDS"
"""A warning, which follows a file's name."""

_FRAME = struct.Struct("<qdqqqqq")
# So that 0.3 seconds is a multiple of 0.1.
_SLACK_SECONDS = 1e-6


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """The parts of each file to classify, and how to combine their results. It is false if it asks for nothing."""

    tiles: Tiles | None = None
    all_frames: bool = False
    every_seconds: float | None = None
    combine: Combine | None = None

    def __bool__(self) -> bool:
        return bool(self.tiles or self.has_frames or self.combine)

    @property
    def has_frames(self) -> bool:
        return self.all_frames or self.every_seconds is not None

    def parameters(self) -> dict[str, str]:
        """Return the query parameters that ask a server for the same."""
        values = {"tiles": self.tiles, "frames": self.all_frames and "all", "every": self.every_seconds}
        return {name: str(value) for name, value in {**values, "combine": self.combine}.items() if value}

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.parameters().items())

    def chosen(self, times: Iterable[float]) -> Iterator[int]:
        """Yield the numbers of the wanted frames, given each frame's time in seconds.

        With `every_seconds`, these are the first frames at or after each of its multiples.
        """
        due = 0.0
        for number, seconds in enumerate(times):
            if seconds + _SLACK_SECONDS >= due:
                yield number
                if not self.has_frames:
                    return
                if every := self.every_seconds:
                    due = ((seconds + _SLACK_SECONDS) // every + 1) * every


WHOLE = Sampling()
"""Asks for the whole of a file's first frame."""


class FirstFrame(NamedTuple):
    """A decoder's pixels for a file that has more frames than the one that was decoded."""

    pixels: memoryview


class Frame(NamedTuple):
    """One frame or page of a file, and how a decoder reaches it."""

    number: int
    seconds: float
    """From the first frame. It is NaN for a page or a still image."""
    pixels: int
    tiles: int = 1
    start: int = 0
    """The number of the frame at which decoding must begin: a video's last keyframe, or a page itself."""
    address: int = 0
    """A video frame's timestamp, or the offset of a TIFF's page."""
    start_address: int = 0

    @property
    def time(self) -> float | None:
        return None if math.isnan(self.seconds) else round(self.seconds, 6)


@dataclass(frozen=True, slots=True, kw_only=True)
class Survey:
    """The wanted frames of one file. They are packed, since a long video may have millions.

    `held_bytes` is the memory to reserve for decoding a video or an animation, and is 0 for stills and pages. `cost` is
    the work of decoding one pixel, where a photo's takes 1.
    """

    packed: bytes
    has_more: bool = False
    """Whether the file has several frames."""
    held_bytes: int = 0
    cost: float = 1
    damage: str | None = None
    """Why the frames end before the file should."""

    def frames(self) -> Iterator[Frame]:
        return map(Frame._make, _FRAME.iter_unpack(self.packed))

    def parts(self, regions: int) -> int:
        """Return the number of results that the frames give, if the request names this many `regions`."""
        return sum(regions or frame.tiles for frame in self.frames())


def pack(frames: Iterable[Frame], most: int | None) -> bytes:
    """Pack frames for a `Survey`. Raises `RequestError` as soon as there are more than `most`."""
    packed = bytearray()
    for count, frame in enumerate(frames, 1):
        check_count(count, most)
        packed += _FRAME.pack(*frame)
    return bytes(packed)


def check_count(parts: int, most: int | None) -> None:
    if most is not None and parts > most:
        raise RequestError(
            "too_large",
            f"a request may hold {most} frames, counting each tile or region of them, and this one holds more; "
            "take fewer with every=SECONDS, split the file, or raise --max-frames",
        )


def tiles_in(sampling: Sampling, size: tuple[int, int]) -> int:
    """Return the number of tiles in a frame, or 1 without tiles. Raises `RequestError` if they are too many."""
    return len(sampling.tiles.regions(*size)) if sampling.tiles else 1
