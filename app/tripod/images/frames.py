"""Encodes Pillow's images and numpy's arrays without loss, so that the decoders can treat them as files."""

import io

import numpy as np
from PIL import Image, ImageOps

from tripod.errors import RequestError

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "I", "F", "I;16B", "I;16L")


def as_file(image: Image.Image | np.ndarray) -> bytes:
    try:
        picture = _from_array(image) if isinstance(image, np.ndarray) else ImageOps.exif_transpose(image)
        if picture.mode not in (*_PNG_MODES, *_TIFF_MODES):
            picture = picture.convert("RGBA")
        picture.save(file := io.BytesIO(), "PNG" if picture.mode in _PNG_MODES else "TIFF", compress_level=0)
    except (OSError, ValueError, SyntaxError, SystemError) as error:
        raise RequestError("damaged_image", f"Pillow cannot read the image ({error}); open it again") from error
    return file.getvalue()


def _from_array(frame: np.ndarray) -> Image.Image:
    if frame.dtype != np.uint8 or frame.shape[2:] not in ((), (1,), (3,), (4,)) or frame.ndim < 2 or not frame.size:
        raise RequestError(
            "not_an_image",
            f"the array is {frame.dtype} {list(frame.shape)}; give uint8 pixels as [height, width] or "
            "[height, width, channels], in RGB order",
        )
    return Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame)
