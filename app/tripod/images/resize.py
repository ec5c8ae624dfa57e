"""Resizes the kept region of an image, with SIMD where there is a wheel for it. The filters are the same either way."""

from dataclasses import replace
from importlib.util import find_spec

import PIL
from PIL import Image

from tripod.images.geometry import Framing

Box = tuple[float, float, float, float]

# The SIMD resizer reads Pillow's buffers in place, so it is used only with releases that it has been tested on.
_NEWEST_PILLOW = 13
_FILTERS = {}
if int(PIL.__version__.partition(".")[0]) <= _NEWEST_PILLOW and find_spec("cykooz_resizer"):
    import cykooz_resizer as simd

    _RESIZER = simd.Resizer()
    _FILTERS = {
        name: simd.ResizeOptions(resize_alg=simd.ResizeAlg.convolution(kind))
        for name, kind in [
            ("bilinear", simd.FilterType.bilinear),
            ("bicubic", simd.FilterType.catmull_rom),
            ("lanczos", simd.FilterType.lanczos3),
        ]
    }

_REACH = {"nearest": 0, "box": 0.5, "bilinear": 1, "hamming": 1, "bicubic": 2, "lanczos": 3}
# Its tables of weights grow with the image's sides.
_MOST_SIMD_SIDE = 8192
_PAD_HEADROOM = 3


def rows_read(box: Box, framing: Framing, height: int) -> tuple[int, int]:
    """Return the range of an image's rows that resizing will read."""
    _, top, _, bottom = box
    reach = _REACH[framing.interpolation] * max(1, (bottom - top) / framing.height) + 1
    return max(0, int(top - reach)), min(height, int(bottom + reach) + 1)


def padded(image: Image.Image, extent: tuple[float, float], framing: Framing) -> bytes:
    """Centre the image on a background of the model's shape, and resize that. `extent` is the picture's part."""
    across, down = extent
    # A ground for all of a long strip would be huge.
    if (factor := int(max(across / framing.width, down / framing.height) / _PAD_HEADROOM)) > 1:
        image, across, down = image.reduce(factor), across / factor, down / factor
    scale = max(across / framing.width, down / framing.height)
    size = max(image.width, round(scale * framing.width)), max(image.height, round(scale * framing.height))
    return cropped(_on_ground(image, size, framing), size, size, replace(framing, resize="squash"))


def cropped(image: Image.Image, size: tuple[int, int], extent: tuple[float, float], framing: Framing) -> bytes:
    """Resize and crop an image whose file has this `size`. A crop larger than the resized image gets a border."""
    own, (across, down) = framing, extent
    left, top, right, bottom = framing.box(*size)
    if framing.pads:
        width, height = framing.scaled_size(*size)
        own = replace(framing, width=min(width, framing.width), height=min(height, framing.height))
        left, top, right, bottom = max(left, 0), max(top, 0), min(right, 1), min(bottom, 1)
    pixels = resize(image, (left * across, top * down, right * across, bottom * down), own)
    if own is framing:
        return pixels
    part = Image.frombytes(image.mode, (own.width, own.height), pixels)
    return _on_ground(part, (framing.width, framing.height), framing).tobytes()


def _on_ground(image: Image.Image, size: tuple[int, int], framing: Framing) -> Image.Image:
    colour = Image.new("RGB", (1, 1), (framing.pad_colour * 3)[:3]).convert(image.mode).getpixel((0, 0))
    ground = Image.new(image.mode, size, colour)
    ground.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return ground


def resize(image: Image.Image, box: Box, framing: Framing) -> bytes:
    size = framing.width, framing.height
    if framing.interpolation not in _FILTERS or max(image.size) > _MOST_SIMD_SIDE or image.readonly:
        return image.resize(size, Image.Resampling[framing.interpolation.upper()], box).tobytes()
    left, top, right, bottom = box
    # Pillow, which models are trained with, goes across and then down, rounding between. The other order moves scores.
    first, last = rows_read(box, framing, image.height)
    rows = _one_pass(image, (left, first, right, last), (framing.width, last - first), framing)
    return _one_pass(rows, (0, top - first, framing.width, bottom - first), size, framing).tobytes()


def _one_pass(image: Image.Image, box: Box, size: tuple[int, int], framing: Framing) -> Image.Image:
    left, top, right, bottom = box
    # Rounding must not push the far edges past the image's.
    width, height = min(right, image.width) - left, min(bottom, image.height) - top
    width, height = width - 1e-9 * (left + width > image.width), height - 1e-9 * (top + height > image.height)
    options = _FILTERS[framing.interpolation]
    options.crop_box = simd.CropBox(left, top, width, height)
    result = Image.new(image.mode, size, None)
    _RESIZER.resize_pil(image, result, options)
    return result
