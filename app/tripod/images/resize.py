"""Resizes the kept region of an image, with SIMD where there is a wheel for it. The filters are the same either way."""

from importlib.util import find_spec

import PIL
from PIL import Image

from tripod.images.geometry import Framing

# The SIMD resizer reads Pillow's buffers in place, so it is used only with releases that it has been tested on.
_NEWEST_PILLOW = 13
_FILTERS = {}
if int(PIL.__version__.partition(".")[0]) <= _NEWEST_PILLOW and find_spec("cykooz_resizer"):
    import cykooz_resizer as simd

    _RESIZER = simd.Resizer()
    _FILTERS = {
        "bilinear": simd.FilterType.bilinear,
        "bicubic": simd.FilterType.catmull_rom,
        "lanczos": simd.FilterType.lanczos3,
    }

# It keeps its working buffer, which grows with the image's sides.
_MOST_SIMD_SIDE = 8192


def resize(image: Image.Image, box: tuple[float, float, float, float], framing: Framing) -> bytes:
    size = framing.width, framing.height
    if framing.interpolation not in _FILTERS or max(image.size) > _MOST_SIMD_SIDE or image.readonly:
        return image.resize(size, Image.Resampling[framing.interpolation.upper()], box).tobytes()
    left, top, right, bottom = box
    # Rounding must not push the far edges past the image's.
    region = simd.CropBox(left, top, min(right, image.width - 1e-9) - left, min(bottom, image.height - 1e-9) - top)
    options = simd.ResizeOptions(
        resize_alg=simd.ResizeAlg.convolution(_FILTERS[framing.interpolation]), crop_box=region
    )
    result = Image.new(image.mode, size, None)
    _RESIZER.resize_pil(image, result, options)
    return result.tobytes()
