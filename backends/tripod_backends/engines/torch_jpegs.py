"""Decodes batches of JPEGs with TorchCodec, by nvJPEG on a card and by libjpeg on the CPU, and resizes them there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tripod_backends.engines.torch_errors import translated
from tripod_backends.engines.torch_resize import resized
from tripod_backends.errors import InferenceFailed, OutOfMemory, Unavailable, brief
from tripod_backends.jpegs import Jpeg
from tripod_backends.model import ImageInput

# The most pixels that are decoded and resized together. They take about 21 bytes each meanwhile.
_MOST_PIXELS = 1 << 24

_Part = tuple[list[int], torch.Tensor]
"""The places of some files in their batch, and their pixels."""


class TorchJpegDecoder:
    """Decodes and resizes JPEGs on a torch device.

    All its work there happens inside `alone`, a context manager that must wait for that work when it ends.
    """

    def __init__(
        self, image: ImageInput, device: torch.device, alone: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        self._image, self._device, self._alone = image, device, alone

    def decode(self, jpegs: Sequence[Jpeg]) -> tuple[list[int], torch.Tensor]:
        parts = [part for places in _groups(jpegs) for part in self._parts(jpegs, places)]
        if len(parts) <= 1:
            return parts[0] if parts else ([], torch.empty(0))
        with translated("gathering decoded images", InferenceFailed), self._alone():
            return [place for places, _ in parts for place in places], torch.cat([pixels for _, pixels in parts])

    def download(self, batch: torch.Tensor) -> NDArray[np.uint8]:
        with translated("reading decoded images", InferenceFailed), self._alone():
            return batch.cpu().numpy()

    def _parts(self, jpegs: Sequence[Jpeg], places: list[int]) -> list[_Part]:
        """Decodes the files together, or else in halves: one bad file fails a whole call, as may a lack of memory."""
        try:
            with translated("decoding JPEGs", InferenceFailed), self._alone():
                return [(places, self._together([jpegs[place] for place in places]))]
        except (InferenceFailed, OutOfMemory):
            halves = [places[: len(places) // 2], places[len(places) // 2 :]] if len(places) > 1 else []
        return [part for half in halves for part in self._parts(jpegs, half)]

    def _together(self, jpegs: Sequence[Jpeg]) -> torch.Tensor:
        images, geometries = decoded([each.data for each in jpegs], self._device), [each.geometry for each in jpegs]
        # The resize computes its addresses from the sizes in the headers.
        if [image.shape for image in images] != [(3, *each.stored) for each in geometries]:
            raise InferenceFailed("a decoded JPEG does not have the size in its header")
        return resized(images, geometries, self._image.height, self._image.width)


def decoded(files: Sequence[bytes], device: torch.device) -> list[torch.Tensor]:
    """Decodes the files in one call, each to uint8 [3, rows, columns]."""
    joined = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
    return list(_decode_jpeg()(joined.split([len(data) for data in files]), mode="RGB", device=device))


def _decode_jpeg() -> Any:
    try:
        from torchcodec.decoders import decode_jpeg
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(
            f"TorchCodec failed to import ({brief(error, 200)}); it needs torch 2.11 or newer, and PyPI's is built for "
            "CUDA 13; run: pip install 'torchcodec>=1.0'"
        ) from error
    return decode_jpeg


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
