"""The interface for decoding JPEGs on the device that runs the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, kw_only=True)
class JpegGeometry:
    """How a decoded JPEG becomes a model's pixels: it is turned upright, then resized, then cropped."""

    stored: tuple[int, int]
    """The height and width of the picture in the file, before it is turned."""
    orientation: int
    """The EXIF orientation, from 1 to 8, which says how to turn the picture upright."""
    scaled: tuple[int, int]
    """The height and width to which the upright picture is resized."""
    corner: tuple[int, int]
    """The top row and left column of the crop in the resized picture. The crop has the size of the model's input."""
    interpolation: str
    """The filter of the resize, `bilinear` or `bicubic`, with antialiasing as in Pillow."""


@dataclass(frozen=True, slots=True)
class Jpeg:
    """A baseline, single-scan, 8-bit JPEG file of three colours. It has no EXIF data, so only `geometry` turns it."""

    data: bytes
    geometry: JpegGeometry


class JpegDecoder(Protocol):
    """Decodes JPEGs on a device, for one session. Tripod calls it on that session's thread."""

    def decode(self, jpegs: Sequence[Jpeg]) -> tuple[list[int], Any]:
        """Decode, turn, resize and crop the files. Returns the indices of those that succeeded, and their pixels.

        The pixels may be of any type, such as a tensor on the device, and Tripod passes them to `Session.start`.
        The CPU decodes the other files. Raises `Unavailable`, with the install command, if a library is missing.
        """

    def download(self, batch: Any) -> NDArray[np.uint8]:
        """Copy pixels that `decode` returned to the host, as RGB in [images, height, width, 3], for Tripod to check."""
