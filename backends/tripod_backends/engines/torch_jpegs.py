"""Decodes, turns, resizes and crops JPEGs with torch: by nvJPEG on a card, and by libjpeg on the CPU."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from tripod_backends.engines.torch_errors import translated
from tripod_backends.errors import InferenceFailed, OutOfMemory
from tripod_backends.jpegs import Geometry, Jpeg
from tripod_backends.model import ImageInput

# Decoded together. They take 27 bytes each while they are resized.
_MOST_PIXELS = 1 << 24
# For each EXIF orientation: whether rows and columns swap, and the axes that are then reversed.
_TURNS = {
    1: (False, []),
    2: (False, [3]),
    3: (False, [2, 3]),
    4: (False, [2]),
    5: (True, []),
    6: (True, [3]),
    7: (True, [2, 3]),
    8: (True, [2]),
}


class TorchJpegDecoder:
    """Work is done inside `alone`, which must wait for it at its end."""

    def __init__(
        self, image: ImageInput, device: torch.device, alone: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        self._image, self._device, self._alone = image, device, alone

    def decode(self, jpegs: Sequence[Jpeg]) -> tuple[list[int], torch.Tensor]:
        found: dict[int, torch.Tensor] = {}
        for places in _groups(jpegs):
            found |= self._each_by_itself_if_need_be(jpegs, places)
        places = sorted(found)
        if not places:
            return [], torch.empty(0)
        with translated("gathering decoded images", InferenceFailed), self._alone():
            return places, torch.stack([found[place] for place in places])

    def download(self, batch: torch.Tensor) -> NDArray[np.uint8]:
        with translated("reading decoded images", InferenceFailed), self._alone():
            return batch.cpu().numpy()

    def _each_by_itself_if_need_be(self, jpegs: Sequence[Jpeg], places: list[int]) -> dict[int, torch.Tensor]:
        """One bad file fails a whole call, and so may a lack of memory that fewer files would not meet."""
        try:
            with translated("decoding JPEGs", InferenceFailed), self._alone():
                return self._together({place: jpegs[place] for place in places})
        except (InferenceFailed, OutOfMemory):
            halves = [places[: len(places) // 2], places[len(places) // 2 :]] if len(places) > 1 else []
        return {place: each for half in halves for place, each in self._each_by_itself_if_need_be(jpegs, half).items()}

    def _together(self, jpegs: dict[int, Jpeg]) -> dict[int, torch.Tensor]:
        planes = dict(zip(jpegs, _decoded([each.data for each in jpegs.values()], self._device), strict=True))
        alike = defaultdict(list)
        for place, each in jpegs.items():
            if planes[place].shape == (3, *each.geometry.stored):
                alike[each.geometry].append(place)
        found: dict[int, torch.Tensor] = {}
        for geometry, places in alike.items():
            framed = self._framed(torch.stack([planes[place] for place in places]), geometry)
            found |= zip(places, framed, strict=True)
        return found

    def _framed(self, images: torch.Tensor, geometry: Geometry) -> torch.Tensor:
        """Turning follows scaling, where it moves fewer pixels."""
        swaps, reversed_axes = _TURNS[geometry.orientation]
        size = geometry.scaled[::-1] if swaps else geometry.scaled
        images = torch.nn.functional.interpolate(images.float(), size, mode=geometry.interpolation, antialias=True)
        images = images.transpose(2, 3) if swaps else images
        images = images.flip(reversed_axes) if reversed_axes else images
        top, left = geometry.corner
        images = images[:, :, top : top + self._image.height, left : left + self._image.width]
        return images.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def _decoded(files: list[bytes], device: torch.device) -> list[torch.Tensor]:
    from torchvision.io import ImageReadMode, decode_jpeg

    buffers = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return list(decode_jpeg(buffers, ImageReadMode.RGB, device))


def _groups(jpegs: Sequence[Jpeg]) -> Iterator[list[int]]:
    places: list[int] = []
    pixels = 0
    for place, each in enumerate(jpegs):
        own = each.geometry.stored[0] * each.geometry.stored[1]
        if places and pixels + own > _MOST_PIXELS:
            yield places
            places, pixels = [], 0
        places.append(place)
        pixels += own
    if places:
        yield places
