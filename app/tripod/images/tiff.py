"""Reads TIFFs. Pillow opens many kinds that it then misreads, so it keeps only the plain ones and tifffile the rest."""

import io
import math
import re
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image
from PIL import TiffImagePlugin as pillow_tiff

from tripod.errors import RequestError
from tripod.images.depth import Levels, eight_bits, levels_of

_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_COLOUR_SAMPLES = {_WHITE_IS_ZERO: 1, _GREY: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4}
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2
_NONE, _LZW, _DEFLATE, _OLD_DEFLATE, _PACKBITS, _LZMA, _ZSTD = 1, 5, 8, 32946, 32773, 34925, 50000
# tifffile unpacks these into a buffer of the size that the header gives. A JPEG, WebP or LERC stream has a size of
# its own, which no limit would check.
_BOUNDED_COMPRESSIONS = (_NONE, _LZW, _DEFLATE, _OLD_DEFLATE, _PACKBITS, _LZMA, _ZSTD)
# Fax (2, 3, 4 and 32771), JPEG (6 and 7) and ThunderScan.
_PILLOW_ONLY_COMPRESSIONS = (2, 3, 4, 32771, 6, 7, 32809)
# The file is read, and its samples are converted, a part at a time. That takes `_SCRATCH_BYTES` at most.
_READ_BYTES, _BLOCK_PIXELS, _SCRATCH_BYTES = 1 << 20, 1 << 16, 6 << 20
# A decoder holds a whole tile, however small the picture is. Only `Tiff` counts that memory.
_LARGE_TILE_PIXELS = 2048 * 2048
_CHANNEL_COUNT = re.compile(r'\AImageJ=.*?^channels=(\d{1,9})|\sSizeC="(\d{1,9})"', re.DOTALL | re.MULTILINE)
_BAND_COLOUR = re.compile(r'sample="([012])" role="colorinterp">(Red|Green|Blue)<')


def open_plain(data: bytes) -> Image.Image | None:
    """The TIFF with its header read by Pillow, or None if Pillow would not read all its samples rightly."""
    try:
        image = pillow_tiff.TiffImageFile(io.BytesIO(data))
    except (SyntaxError, OSError, ValueError):  # Pillow has no mode for its pixels, or it is damaged.
        return None
    if not _is_plain(image):
        return None
    if image.tag_v2.get(pillow_tiff.PHOTOMETRIC_INTERPRETATION) != _YCBCR or image.mode == "L":
        return image
    # Pillow's own decoder of uncompressed files knows nothing of subsampled colour, and libtiff does.
    pillow_tiff.READ_LIBTIFF = True
    try:
        return pillow_tiff.TiffImageFile(io.BytesIO(data))
    finally:
        pillow_tiff.READ_LIBTIFF = False


def _is_plain(image: pillow_tiff.TiffImageFile) -> bool:
    tags = image.tag_v2
    photometric, samples = tags.get(pillow_tiff.PHOTOMETRIC_INTERPRETATION), tags.get(pillow_tiff.SAMPLESPERPIXEL, 1)
    compression, is_planar = tags.get(pillow_tiff.COMPRESSION, _NONE), tags.get(pillow_tiff.PLANAR_CONFIGURATION) == 2
    tile_pixels = tags.get(pillow_tiff.TILEWIDTH, 0) * tags.get(pillow_tiff.TILELENGTH, 0)
    if (
        tile_pixels > max(_LARGE_TILE_PIXELS, 2 * image.width * image.height)
        or max(tags.get(pillow_tiff.BITSPERSAMPLE, (1,))) > 8
        or max(tags.get(pillow_tiff.SAMPLEFORMAT, (1,))) > 1
        or (photometric in (_WHITE_IS_ZERO, _GREY) and samples > len(image.getbands()))
        or (samples == 1 and channels_in_pages(str(tags.get(pillow_tiff.IMAGEDESCRIPTION))) > 1)
    ):
        return False
    if compression in _PILLOW_ONLY_COMPRESSIONS or photometric == _YCBCR or (photometric == _LAB and not is_planar):
        return compression in (*_PILLOW_ONLY_COMPRESSIONS, *_BOUNDED_COMPRESSIONS)
    return (
        photometric in (_WHITE_IS_ZERO, _GREY, _RGB)
        and image.mode in ("1", "L", "LA", "RGB", "RGBA")
        and not is_planar
        and tags.get(pillow_tiff.FILLORDER, 1) == 1
        and (
            compression in (_LZW, _DEFLATE, _OLD_DEFLATE)
            or (compression in (_NONE, _PACKBITS) and tags.get(pillow_tiff.PREDICTOR, 1) == 1)
        )
    )


def channels_in_pages(description: str) -> int:
    """ImageJ and OME-TIFF give each channel of a picture a page of its own, and say so in the description."""
    found = _CHANNEL_COUNT.search(description)
    return int(found[1] or found[2]) if found else 1


def _refusal(cause: str, remedy: str = "save it as a grey or RGB picture") -> RequestError:
    return RequestError("not_an_image", f"this TIFF {cause}; {remedy}")


def _name(tag_value: Any) -> str:
    return str(getattr(tag_value, "name", tag_value))


class Tiff:
    """The first page of a TIFF. Only its header is read until `image` is called, which takes `held_bytes` of memory."""

    def __init__(self, data: bytes) -> None:
        # For these microscopes' files, tifffile would read the header of every page.
        file = tifffile.TiffFile(io.BytesIO(data), is_lsm=False, is_scanimage=False)
        page = self._page = file.pages[0]
        self.size: tuple[int, int] = page.imagewidth, page.imagelength
        self._photometric = page.photometric
        if "PhotometricInterpretation" not in page.tags and page.bitspersample != 1:
            self._photometric = _GREY
        self._check_kind()
        self._colours, self._alpha = self._bands()
        self._check_whole(len(data))
        pixels, item_bytes = math.prod(self.size), page.dtype.itemsize
        unpacking_bytes = 3 * math.prod(page.chunks) * item_bytes + 2 * max(page.databytecounts)
        stored_bytes = pixels * page.samplesperpixel * item_bytes
        self.held_bytes: int = stored_bytes + max(unpacking_bytes, 3 * pixels) + _SCRATCH_BYTES

    def _check_kind(self) -> None:
        page = self._page
        if page.dtype is None or page.dtype.kind not in "bfiu":
            raise _refusal(f"has samples of {page.bitspersample} bits in the format {_name(page.sampleformat)}")
        if page.imagedepth > 1:
            raise _refusal(f"is a volume of {page.imagedepth} slices", "save one slice as a grey or RGB picture")
        if page.compression not in _BOUNDED_COMPRESSIONS:
            raise _refusal(
                f"has {page.samplesperpixel} bands of {page.bitspersample} bits with {_name(page.compression)} "
                "compression, which Tripod does not read",
                "save it with LZW, deflate or no compression",
            )
        if self._photometric not in _COLOUR_SAMPLES or page.tags.valueof("InkSet", 1) != 1:
            raise _refusal(f"has {page.bitspersample}-bit colours of the kind {_name(self._photometric)}")
        if page.samplesperpixel == 1 and (channels := channels_in_pages(page.description)) > 1:
            raise _refusal(f"keeps {channels} channels on separate pages", "merge them into a grey or RGB picture")

    def _bands(self) -> tuple[list[int], int | None]:
        """The samples of a pixel that hold its colour, in order, and the one that holds its opacity."""
        page, colours = self._page, _COLOUR_SAMPLES[self._photometric]
        samples, extras = page.samplesperpixel, page.extrasamples
        kinds = dict(enumerate(extras, samples - len(extras)))
        alpha = next((n for n, kind in kinds.items() if kind in (_PREMULTIPLIED_ALPHA, _ALPHA) and n >= colours), None)
        if self._photometric == _RGB and samples == 4 and not extras:
            alpha = 3
        bands = [n for n in range(samples) if n != alpha]
        if self._photometric in (_WHITE_IS_ZERO, _GREY) and len(bands) == 3:
            # GDAL and others write colour pictures as three grey bands. GDAL may say which band is which.
            named = {colour: int(n) for n, colour in _BAND_COLOUR.findall(page.tags.valueof("GDAL_METADATA", ""))}
            return [named[each] for each in ("Red", "Green", "Blue")] if len(named) == 3 else bands, alpha
        if len(bands) < colours or (self._photometric in (_WHITE_IS_ZERO, _GREY) and len(bands) > 1):
            raise _refusal(
                f"has {len(bands)} bands, and does not say which are red, green and blue",
                "save one band as a grey picture, or three as an RGB one",
            )
        return bands[:colours], alpha

    def _check_whole(self, file_bytes: int) -> None:
        """tifffile would fill the strips that a file lacks with black."""
        page = self._page
        # Some writers overstate the length of uncompressed strips, and tifffile notices when those are short.
        ends = [
            offset + (min(size, 1) if page.compression == _NONE else size)
            for offset, size in zip(page.dataoffsets, page.databytecounts, strict=False)
        ]
        if len(ends) < math.prod(page.chunked) or max(ends) > file_bytes:
            raise RequestError("damaged_image", "the TIFF is cut short, and lacks some of its pixels; send it again")

    def image(self) -> Image.Image:
        """The picture in 8-bit grey or RGB, with transparency put on white and its orientation in its EXIF."""
        pixels = self._pixels().reshape(*self.size[::-1], -1)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        image.getexif()[ExifTags.Base.Orientation] = int(self._page.tags.valueof("Orientation", 1))
        return image

    def _pixels(self) -> np.ndarray:
        page = self._page
        stored = page.asarray(squeeze=False, maxworkers=1, buffersize=_READ_BYTES)
        values = stored.reshape(len(stored), -1).T if len(stored) > 1 else stored.reshape(-1, page.samplesperpixel)
        if values.dtype.kind == "b":
            values = values.view(np.uint8)
        blocks = [slice(start, start + _BLOCK_PIXELS) for start in range(0, len(values), _BLOCK_PIXELS)]
        if page.nodata and (values.dtype.kind != "u" or values.itemsize > 2):
            for block in blocks:  # GDAL's mark for missing data is extreme, and would be taken for white.
                values[block][values[block] == page.nodata] = 0
        levels = self._levels(values[:, min(self._colours) : max(self._colours) + 1])
        opacities = levels if self._alpha is None else self._levels(values[:, self._alpha, None])
        is_grey = len(self._colours) == 1 and self._photometric != _PALETTE
        pixels = np.empty((len(values), 1 if is_grey else 3), np.uint8)
        for block in blocks:
            pixels[block] = self._colour(values[block, self._colours], levels)
            if self._alpha is not None:
                pixels[block] = self._on_white(pixels[block], eight_bits(values[block, self._alpha, None], opacities))
        return pixels

    def _levels(self, values: np.ndarray) -> Levels:
        page = self._page
        # tifffile itself widens samples of unequal sizes, such as RGB in 5, 6 and 5 bits.
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8 * values.itemsize
        # Cameras put 10, 12 or 14 bits into samples of 16, and may say so by giving the highest value.
        stated = np.max(page.tags.valueof("MaxSampleValue", page.tags.valueof("SMaxSampleValue", 0)))
        if bits > 8 and stated in (255, 1023, 4095, 16383) and values.min() >= 0 and values.max() <= stated:
            return 0, float(stated)
        return levels_of(values, bits)

    def _colour(self, samples: np.ndarray, levels: Levels) -> np.ndarray:
        if self._photometric == _PALETTE:
            table = self._page.colormap
            # A palette has 16 bits, but some writers fill it with 8-bit values.
            return np.asarray(table[:, samples[:, 0]].T >> (8 if table.max() > 255 else 0))
        colour = eight_bits(samples, levels)
        if self._photometric == _CMYK:
            return np.asarray(Image.frombytes("CMYK", (len(colour), 1), colour.tobytes()).convert("RGB")).reshape(-1, 3)
        return 255 - colour if self._photometric == _WHITE_IS_ZERO else colour

    def _on_white(self, colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        opacity = alpha / np.float32(255)
        if _PREMULTIPLIED_ALPHA not in self._page.extrasamples:
            colour = colour * opacity
        elif self._photometric in (_WHITE_IS_ZERO, _CMYK):
            return colour  # Ink that is multiplied by its opacity already fades to white.
        return np.asarray(np.minimum(colour + 255 * (1 - opacity) + 0.5, 255))
