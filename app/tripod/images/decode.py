"""Decodes one image within limits. Runs in the decoder processes."""

import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image

from tripod.errors import RequestError
from tripod.images.formats import UnusualTiff, open_image
from tripod.images.geometry import Framing
from tripod.images.jpeg import components_in_first_scan, endings, plain_frame, top_rows
from tripod.images.limits import DecodeLimits, NeedsMemory
from tripod.images.regions import IMAGE_SIZE
from tripod.images.resize import cropped, padded, resize, rows_read

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What a decoder holds for each pixel, with the copies made on the way to RGB. Pillow stores RGB in four bytes.
_BYTES_PER_PIXEL = {"WEBP": 20, "AVIF": 24, "HEIF": 20}
_USUAL_BYTES_PER_PIXEL = 12
# Reduced-scale decoding averages blocks. With this much left for the real filter to do, the model sees no difference.
_HEADROOM = 1.4


def decode(
    data: bytes, framing: Framing, limits: DecodeLimits, granted_bytes: int
) -> bytes | NeedsMemory | RequestError:
    """Return an image's uint8 pixels as [height, width, channels], or an error, or the memory that it needs first."""
    try:
        return _decode_plain(data, framing, limits, granted_bytes) or _decode(data, framing, limits, granted_bytes)
    except Exception as error:  # On damaged input Pillow's plugins raise nearly every built-in type.
        return refusal(error)


def refusal(error: Exception) -> RequestError:
    """Return the result of a file whose decoding raised `error`."""
    if isinstance(error, RequestError):
        return RequestError(error.code, error.detail)  # Without its traceback, which holds the image.
    if isinstance(error, MemoryError):
        return RequestError("too_large", "the host has no memory to decode this image; send a smaller one")
    return RequestError("damaged_image", f"the image is damaged or cut short ({error}); send it again")


def _decode_plain(data: bytes, framing: Framing, limits: DecodeLimits, granted_bytes: int) -> bytes | None:
    """Decode the commonest kind of JPEG to the pixels that `_decode` gives, but faster. Returns None for any other."""
    if framing.channels != 3 or framing.pads or framing.regions or framing.tiles or not (frame := plain_frame(data)):
        return None
    width, height = frame.width, frame.height
    least_width, least_height = _least_size(framing.scaled_size(width, height))
    most_pixels = min(limits.max_pixels, min(granted_bytes, limits.memory_bytes) // _USUAL_BYTES_PER_PIXEL)
    if width * height > most_pixels or (
        framing.reduced_decode and width >= 2 * least_width and height >= 2 * least_height
    ):
        return None
    left, top, right, bottom = framing.box(width, height)
    box = left * width, top * height, right * width, bottom * height
    data, height = top_rows(data, frame, rows_read(box, framing, height)[1])
    image = Image.new("RGB", (width, height), None)
    try:
        image.frombytes(data, "jpeg", "RGB", "")
    except ValueError:
        return None  # The long way says better what is wrong.
    return resize(image, box, framing)


def _least_size(wanted: tuple[int, int]) -> tuple[int, int]:
    return int(wanted[0] * _HEADROOM), int(wanted[1] * _HEADROOM)


def _decode(data: bytes, framing: Framing, limits: DecodeLimits, granted_bytes: int) -> bytes | NeedsMemory:
    try:
        image = open_image(data)
    except UnusualTiff:
        return _decode_tiff(data, framing, limits, granted_bytes)
    width, height = image.size
    limits.check_size(image.size)
    is_jpeg = image.format in ("JPEG", "MPO")
    held_bytes, extent, least = 0, None, None
    if is_jpeg:
        sideways = orientation_of(image) >= 5
        wanted = framing.needed_size(height, width)[::-1] if sideways else framing.needed_size(width, height)
        held_bytes = _coefficient_bytes(image, data)
        # Nearest-neighbour sampling picks single source pixels, which reduced-scale decoding would average.
        least = _least_size(wanted) if framing.reduced_decode and framing.interpolation != "nearest" else None
        extent = drafted[1][2:] if (drafted := image.draft(None, least)) else None
    held_bytes += held_bytes_of(image)
    limits.check_memory(held_bytes, f"{width} x {height} {image.format}")
    if held_bytes > granted_bytes:
        return NeedsMemory(held_bytes)
    try:
        image.load()
    except OSError:
        if not is_jpeg or not (whole := _ended(data, len(image.getbands()), least)):
            raise
        image = whole
    # The TIFF decoder turns the image itself as it loads.
    return framed(image, (width, height) if is_jpeg else image.size, extent, framing)


def _decode_tiff(data: bytes, framing: Framing, limits: DecodeLimits, granted_bytes: int) -> bytes | NeedsMemory:
    from tripod.images.tiff import Tiff

    tiff = Tiff(data)
    limits.check_size(tiff.size)
    width, height = tiff.size
    held_bytes = max(tiff.held_bytes, width * height * _USUAL_BYTES_PER_PIXEL)
    limits.check_memory(held_bytes, f"{width} x {height} TIFF")
    if held_bytes > granted_bytes:
        return NeedsMemory(held_bytes)
    return framed(tiff.image(), tiff.size, None, framing)


def held_bytes_of(image: Image.Image) -> int:
    """Return the memory that decoding an image takes, judged from its header."""
    return image.width * image.height * _BYTES_PER_PIXEL.get(image.format or "", _USUAL_BYTES_PER_PIXEL)


def _ended(data: bytes, components: int, least: tuple[int, int] | None) -> Image.Image | None:
    """Decode a JPEG that lacks only its end marker. Returns None if it lacks pixels, which libjpeg would make up."""
    image, checksums = None, set()
    for ending in endings(data, components):
        image = open_image(ending)
        image.draft(None, least)
        checksums.add(zlib.crc32(image.tobytes()))
    return image if len(checksums) == 1 else None


def framed(image: Image.Image, size: tuple[int, int], extent: Sequence[float] | None, framing: Framing) -> bytes:
    """Turn a decoded image upright, and return the model's input for it or for each of its regions.

    `size` is the size in the file. `extent` is what that has become, if the image was decoded at reduced scale.
    """
    (width, height), (across, down) = size, extent or size
    orientation = orientation_of(image)
    image = _plain(image, "L" if framing.channels == 1 else "RGB")
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
        if orientation >= 5:
            width, height, across, down = height, width, down, across
    if not (regions := framing.regions_in(width, height)):
        return _fitted(image, (width, height), (across, down), framing)
    parts = []
    for box in (region.within(width, height) for region in regions):
        if box is None:
            parts.append(bytes(framing.size_bytes))
            continue
        left, top = int(box[0] * across / width), int(box[1] * down / height)
        right, bottom = round(box[2] * across / width), round(box[3] * down / height)
        part = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
        parts.append(_fitted(part, (box[2] - box[0], box[3] - box[1]), part.size, framing))
    return b"".join([*parts, IMAGE_SIZE.pack(width, height)])


def _fitted(image: Image.Image, size: tuple[int, int], extent: tuple[float, float], framing: Framing) -> bytes:
    if framing.resize == "pad" and not framing.pad_last:
        return padded(image, extent, framing)
    return cropped(image, size, extent, framing)


def orientation_of(image: Image.Image) -> int:
    with suppress(SyntaxError, ValueError, OSError, struct.error):  # Broken metadata does not spoil the pixels.
        if image.format not in ("JPEG", "MPO") or "exif" in image.info or "xmp" in image.info:
            value = image.getexif().get(ExifTags.Base.Orientation)
            return value if isinstance(value, int) and value in _TURNS else 1
    return 1


def _coefficient_bytes(image: Any, data: bytes) -> int:
    """Return the extra memory for a JPEG of several scans, which keeps two bytes for every sample at any scale."""
    # If the first scan lacks a component, more scans follow.
    if not image.info.get("progressive") and components_in_first_scan(data) == image.layers:
        return 0
    samples = [across * down for _, across, down, _ in image.layer]
    return int(2 * image.width * image.height * sum(samples) / max(samples))


def _plain(image: Image.Image, mode: str) -> Image.Image:
    """Convert an image to `mode`, with eight bits a channel and transparency put on white."""
    if image.mode.startswith("I"):
        image = _eight_bits(image)
    if image.has_transparency_data:
        see_through = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(see_through, mask=see_through)
    return image if image.mode == mode else image.convert(mode)


def _eight_bits(image: Image.Image) -> Image.Image:
    import numpy as np

    from tripod.images.depth import eight_bits

    values = np.asarray(image)
    # Pillow widens the whole numbers of a PNG or a PPM to 16 bits, whichever mode it gives them.
    pixels = eight_bits(values, (0, 65535))
    if isinstance(key := image.info.get("transparency"), int):
        pixels[values == key] = 255
    return Image.fromarray(pixels)
