"""JPEGs that are decoded where the model runs. Private to the built-in adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, kw_only=True)
class Geometry:
    """The way from a JPEG to a model's pixels: turned by EXIF `orientation`, then scaled, then cropped.

    Sizes and the crop's corner are rows first.
    """

    stored: tuple[int, int]
    orientation: int
    scaled: tuple[int, int]
    corner: tuple[int, int]
    interpolation: str


@dataclass(frozen=True, slots=True)
class Jpeg:
    """A baseline, single-scan, 8-bit file of three colours. It has no EXIF, so only `geometry` turns it."""

    data: bytes
    geometry: Geometry


class JpegDecoder(Protocol):
    """Called on its session's thread."""

    def decode(self, jpegs: Sequence[Jpeg]) -> tuple[list[int], Any]:
        """The places of the files that it could decode, and their pixels, as a batch that only its session takes.

        Raises `Unavailable`, with the install line, if its library is missing.
        """

    def download(self, batch: Any) -> NDArray[np.uint8]: ...
