"""Parts of an image that are each classified as if they were files of their own."""

import itertools
import math
import re
import struct
from typing import NamedTuple, Self

from tripod.errors import RequestError

IMAGE_SIZE = struct.Struct("<II")
"""The upright image's width and height, which follow the regions' pixels."""

_FARTHEST = 1_000_000_000
# A decoder cuts out and resizes about this many pixels in a second or two.
_TURN_PIXELS = 200_000_000
# Each turn decodes the image again, which costs about as much as this many regions of its full size.
_LEAST_IMAGES_IN_TURN = 4
# What a decoder usually holds for each pixel, by which the size of an image is judged from its memory.
_BYTES_PER_PIXEL = 12


class Region(NamedTuple):
    """A rectangle, in pixels of the upright image."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def parse(cls, given: object) -> Self:
        """Read a region from text or four numbers. Detectors give fractions of a pixel, which are rounded."""
        try:
            parts = re.split(r"[,\s]+", given.strip("[]() ")) if isinstance(given, str) else given
            x, y, width, height = numbers = [float(each) for each in parts]  # type: ignore[attr-defined]
            if not all(math.isfinite(each) and abs(each) <= _FARTHEST for each in numbers):
                raise ValueError
        except (TypeError, ValueError, OverflowError):
            raise _bad(given, "give four numbers, X,Y,W,H") from None
        if min(width, height) < 1:
            raise _bad(given, "give X,Y,W,H in pixels and not as fractions, with W and H of 1 or more")
        return cls(round(x), round(y), round(width), round(height))

    def within(self, width: int, height: int) -> tuple[int, int, int, int] | None:
        """Return the left, top, right and bottom of the part that is inside the image, or None if no part is."""
        left, top = max(self.x, 0), max(self.y, 0)
        right, bottom = min(self.x + self.width, width), min(self.y + self.height, height)
        return (left, top, right, bottom) if left < right and top < bottom else None

    def __str__(self) -> str:
        return ",".join(map(str, self))


def first_turn(regions: tuple[Region, ...], held_bytes: int) -> tuple[Region, ...]:
    """Return the regions that a decoder may do in one turn, for an image that takes `held_bytes` to decode."""
    return leading(regions, held_bytes // _BYTES_PER_PIXEL)


def leading(regions: tuple[Region, ...], pixels: int) -> tuple[Region, ...]:
    """Return the first of `regions` that a decoder may do in one turn, for an image of this many `pixels`."""
    most_pixels = max(_TURN_PIXELS, _LEAST_IMAGES_IN_TURN * pixels)
    totals = itertools.accumulate(min(region.width * region.height, pixels) for region in regions)
    return regions[: sum(total <= most_pixels for total in totals)]


def upright_size(data: memoryview) -> tuple[int, int]:
    """Return the width and height of the image whose regions' pixels a decoder gave as `data`."""
    width, height = IMAGE_SIZE.unpack(data[-IMAGE_SIZE.size :])
    return width, height


def split(data: memoryview, regions: tuple[Region, ...], size_bytes: int) -> list[memoryview | RequestError]:
    """Divide the pixels that a decoder gave for `regions` among them. A region outside the image gets an error."""
    width, height = upright_size(data)
    outside = f"lies outside the image, which is {width} x {height} when upright; give X,Y,W,H from its top left"
    return [
        data[place * size_bytes : (place + 1) * size_bytes]
        if region.within(width, height)
        else RequestError("bad_request", f"the region {region} {outside}")
        for place, region in enumerate(regions)
    ]


def _bad(given: object, remedy: str) -> RequestError:
    return RequestError("bad_request", f"region is {str(given)[:60]!r}; {remedy}")
