"""Lays out the overlapping regions that cover an image."""

import math
from typing import NamedTuple

from tripod.errors import RequestError
from tripod.images.regions import Region

MOST_TILES = 256
# The least and the most of a tile's side that it shares with its neighbour. The least is more than a centre crop drops.
_LEAST_OVERLAP, _MOST_OVERLAP = 0.2, 0.5


class Tiles(NamedTuple):
    """A grid of tiles. `AUTO`, which has no columns or rows, stands for the fewest squares that cover an image."""

    columns: int
    rows: int

    def number_in(self, width: int, height: int) -> int:
        """Return the number of tiles in an image, which is the same whichever way the image is turned."""
        return self.columns * self.rows or math.ceil(max(width, height) / min(width, height))

    def regions(self, width: int, height: int) -> tuple[Region, ...]:
        """Return the tiles of an upright image, row by row."""
        if (count := self.number_in(width, height)) > MOST_TILES:
            raise RequestError(
                "too_large",
                f"an image of {width} x {height} takes {count} square tiles, and the limit is {MOST_TILES}; "
                "give tiles as COLUMNSxROWS",
            )
        if self == AUTO:
            across = down = min(width, height)
            columns, rows = (count, 1) if width > height else (1, count)
        else:
            columns, rows = self
            # A model crops a tile to a square, so the shorter side grows towards the longer as far as it can.
            side = max(_side(width, columns, _LEAST_OVERLAP), _side(height, rows, _LEAST_OVERLAP))
            across = min(side, _side(width, columns, _MOST_OVERLAP))
            down = min(side, _side(height, rows, _MOST_OVERLAP))
        return tuple(
            Region(x, y, across, down) for y in _starts(height, down, rows) for x in _starts(width, across, columns)
        )

    def __str__(self) -> str:
        return "auto" if self == AUTO else f"{self.columns}x{self.rows}"


AUTO = Tiles(0, 0)


def _side(length: int, count: int, overlap: float) -> int:
    return min(length, math.ceil(length / (count - (count - 1) * overlap)))


def _starts(length: int, side: int, count: int) -> list[int]:
    return [round(place * (length - side) / max(1, count - 1)) for place in range(count)]
