"""Resizes the kept region of an image, with SIMD where there is a wheel for it. The filters are the same either way."""

from PIL import Image

from tripod.images.geometry import Framing

try:
    import cykooz_resizer as simd

    _RESIZER = simd.Resizer()
    _FILTERS = {"bilinear": simd.FilterType.bilinear, "bicubic": simd.FilterType.catmull_rom, "lanczos": simd.FilterType.lanczos3}
except ImportError:
    _FILTERS = {}

# Its copy of the pixels and its working buffer, which it keeps, are worth their memory only for ordinary sizes.
_MOST_SIMD_SIDE = 2048


def resize(image: Image.Image, box: tuple[float, float, float, float], framing: Framing) -> bytes:
    if framing.interpolation not in _FILTERS or max(image.size) > _MOST_SIMD_SIDE:
        return image.resize((framing.width, framing.height), Image.Resampling[framing.interpolation.upper()], box).tobytes()
    left, top, right, bottom = box
    # Rounding must not push the far edges past the image's.
    region = simd.CropBox(left, top, min(right, image.width - 1e-9) - left, min(bottom, image.height - 1e-9) - top)
    options = simd.ResizeOptions(resize_alg=simd.ResizeAlg.convolution(_FILTERS[framing.interpolation]), crop_box=region)
    kind = simd.PixelType.U8 if image.mode == "L" else simd.PixelType.U8x3
    result = simd.ImageData(framing.width, framing.height, kind)
    _RESIZER.resize(simd.ImageData(image.width, image.height, kind, image.tobytes()), result, options)
    return bytes(result.get_buffer())
