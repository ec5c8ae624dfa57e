"""The methods `classify` and `embed`, written once for `Classifier`, `Client` and `AsyncClient`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from PIL.Image import Image as Picture

from tripod.errors import RequestError, UserError
from tripod.images.frames import as_file
from tripod.images.sampling import Combine
from tripod.inference.output_options import OutputOptions, classes_from, regions_from, sampling_from, score_from

Image = str | os.PathLike[str] | bytes | Picture | np.ndarray
"""A path, the bytes of a file, one of Pillow's images, or uint8 pixels in RGB order."""
Regions = str | Iterable[float] | Iterable[str | Iterable[float]]
"""X, Y, W and H, or several of those."""
Results = list[dict[str, Any]]
Source = bytes | Path | RequestError
"""An image as a file's bytes or path, or the reason why it is no image."""

R = TypeVar("R")


class ImageMethods(ABC, Generic[R]):
    """Checks the arguments of `classify` and `embed`. `R` is `Results`, or a coroutine that gives them."""

    _most_regions: int

    def classify(
        self,
        images: Image | Iterable[Image],
        top_k: int = 5,
        device: str | None = None,
        *,
        classes: str | Iterable[str] | None = None,
        min_score: float | None = None,
        region: Regions | None = None,
        tiles: str | tuple[int, int] | None = None,
        frames: Literal["all"] | None = None,
        every: float | None = None,
        combine: Combine | None = None,
    ) -> R:
        """Return one result for each image, or for each of its regions, tiles or frames, as `/v1/classify` does."""
        if top_k < 0:
            raise UserError("top_k is negative; give a whole number, or 0 for every score")
        options = OutputOptions(
            top_k=top_k,
            classes=classes_from(classes),
            min_score=score_from(min_score),
            regions=regions_from(region, self._most_regions),
            sampling=sampling_from(tiles, frames, every, combine),
        )
        return self._ask(map(_source, _listed(images)), options, device)

    def embed(
        self,
        images: Image | Iterable[Image],
        device: str | None = None,
        *,
        region: Regions | None = None,
        tiles: str | tuple[int, int] | None = None,
        frames: Literal["all"] | None = None,
        every: float | None = None,
        combine: Combine | None = None,
    ) -> R:
        """Return one result for each image, or for each of its regions, tiles or frames, as `/v1/embed` does."""
        options = OutputOptions(
            embed=True,
            regions=regions_from(region, self._most_regions),
            sampling=sampling_from(tiles, frames, every, combine),
        )
        return self._ask(map(_source, _listed(images)), options, device)

    @abstractmethod
    def _ask(self, images: Iterable[Source], options: OutputOptions, device: str | None) -> R:
        """Get the results of all the images, in order. Pixels are encoded only as `images` is iterated."""


def _listed(images: Any) -> list[Any]:
    """Tells one image from several. An array of numbers holds pixels, and any other array or Series holds images."""
    if isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Picture) or hasattr(images, "read"):
        return [images]
    if not hasattr(images, "__array__"):
        return list(images) if isinstance(images, Iterable) else [images]
    array = np.asarray(images)
    if array.dtype.kind not in "OUST" and array.shape != (0,):
        return [array] if array.ndim < 4 else list(array)
    if array.ndim > 1 and array.size != len(array):
        raise UserError(f"the images are a table of {list(array.shape)}; give only the column that holds them")
    return list(array.ravel())


def _source(image: Any) -> Source:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    try:
        if isinstance(image, Picture) or hasattr(image, "__array__"):
            return as_file(image if isinstance(image, Picture) else np.asarray(image))
    except RequestError as error:
        return error
    detail = f"{image!r:.60} is no image; give a path, the bytes of a file, one of Pillow's images, or uint8 pixels"
    return RequestError("not_an_image", detail)
