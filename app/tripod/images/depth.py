"""Brings images of more than eight bits a channel down to eight, and reads the TIFFs among them that Pillow cannot."""

import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from tripod.errors import RequestError

# Filters overshoot, and highlights may be brighter than white, so nearly all the values decide, with room to spare.
_MOST_PERCENT, _OVERSHOOT = 99, 2
_SAMPLED_VALUES = 1 << 16
_GREY, _INVERTED_GREY, _RGB = 1, 0, 2


def eight_bits(values: np.ndarray) -> np.ndarray:
    """Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
    scaled = values.astype(np.float32)
    white = _white(scaled) if values.dtype.kind == "f" else max(float(scaled.max()), 65535.0)
    np.nan_to_num(scaled, copy=False, posinf=white, neginf=0).clip(0, white, out=scaled)
    scaled *= 255 / white
    scaled += 0.5
    return scaled.astype(np.uint8)


def _white(values: np.ndarray) -> float:
    sample = values.ravel()[:: (values.size // _SAMPLED_VALUES) | 1]
    if not (sample := sample[np.isfinite(sample)]).size:
        return 1
    bright = float(np.percentile(sample, _MOST_PERCENT))
    # A dark picture in whole numbers has not been divided by anything.
    if bright <= _OVERSHOOT and not (sample.max() > _OVERSHOOT and np.array_equal(sample, sample.round())):
        return 1
    return 255 if bright <= 255 * _OVERSHOOT else max(bright, 65535)


class DeepTiff:
    """A TIFF's first page, of which only the header has been read."""

    def __init__(self, data: bytes) -> None:
        import tifffile

        self._page: Any = tifffile.TiffFile(io.BytesIO(data)).pages[0]
        page = self._page
        self.size: tuple[int, int] = page.imagewidth, page.imagelength
        self._colours = {_GREY: 1, _INVERTED_GREY: 1, _RGB: 3}.get(page.photometric, 0)
        if not 0 < self._colours <= page.samplesperpixel <= 4 or page.imagedepth > 1 or page.dtype.kind not in "fiu":
            raise RequestError(
                "not_an_image",
                f"this TIFF has {page.samplesperpixel} channels of {page.dtype}, and is no grey or RGB picture; "
                "save it as one",
            )
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.predictor not in tifffile.TIFF.UNPREDICTORS:
            raise RequestError(
                "not_an_image",
                f"this {page.dtype} TIFF's compression cannot be read; save it with none or plain deflate, "
                "or on the server run: pip install imagecodecs",
            )
        pixels = max(page.imagewidth * page.imagelength, page.tilewidth * page.tilelength)
        self.held_bytes: int = pixels * page.samplesperpixel * (2 * page.dtype.itemsize + 5)

    def image(self) -> Image.Image:
        page = self._page
        values = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(values, 0, -1).reshape(*self.size[::-1], -1)  # Its channels may lie in planes.
        colour, alpha = values[..., : self._colours], values[..., self._colours :][..., :1]
        has_alpha = alpha.size and any(page.extrasamples[:1])
        parts = [
            each if each.dtype == np.uint8 else eight_bits(each)
            for each in ([colour, alpha] if has_alpha else [colour])
        ]
        if page.photometric == _INVERTED_GREY:
            parts[0] = 255 - parts[0]
        pixels = np.concatenate(parts, axis=-1)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        return image
