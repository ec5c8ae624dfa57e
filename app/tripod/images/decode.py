"""Decodes one image within limits. Runs in the decoder processes."""

import io
import os
import struct
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image, ImageFile

from tripod.errors import RequestError
from tripod.images.formats import open_image
from tripod.images.geometry import Framing
from tripod.images.jpeg import components_in_first_scan, plain_frame, top_rows
from tripod.images.limits import DecodeLimits, NeedsMemory
from tripod.images.resize import resize, rows_read
from tripod.processes.frames import Bulk
from tripod.processes.system import wait_your_turn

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
_GOOD_TIME_SECONDS = 0.05
# Pillow hands pixels over in blocks, which it then joins. A usual model's input fits in one of these.
_BLOCK_BYTES = 256 << 10


class Decoder:
    """What the pool calls."""

    def __init__(self) -> None:
        warnings.simplefilter("ignore")  # Pillow warns about odd metadata, which is the sender's business.
        ImageFile.MAXBLOCK = _BLOCK_BYTES
        wait_your_turn()

    def decode(
        self, images: Sequence[tuple[bytes, Framing, tuple[int, int] | None]], limits: DecodeLimits, granted_bytes: int
    ) -> list[Bulk | NeedsMemory | RequestError]:
        """An outcome for the first image, and for as many more as are reached in good time.

        Pixels that have a slot, which is a file and an offset, are written there and not returned.
        """
        outcomes: list[Bulk | NeedsMemory | RequestError] = []
        deadline = time.monotonic() + _GOOD_TIME_SECONDS
        for data, framing, slot in images:
            outcome = decode(data, framing, limits, granted_bytes)
            if slot and isinstance(outcome, bytes) and os.pwrite(slot[0], outcome, slot[1]) == len(outcome):
                outcome = b""
            outcomes.append(Bulk(outcome) if isinstance(outcome, bytes) else outcome)
            if time.monotonic() > deadline:
                break
        return outcomes

    def to_png(self, pixels: bytes, framing: Framing) -> bytes:
        file = io.BytesIO()
        mode = "L" if framing.channels == 1 else "RGB"
        Image.frombytes(mode, (framing.width, framing.height), pixels).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def warm(self) -> None:
        file = io.BytesIO()
        Image.new("RGB", (16, 16)).save(file, "JPEG")
        _decode(file.getvalue(), Framing(height=8, width=8), DecodeLimits(), 1 << 20)


def decode(
    data: bytes, framing: Framing, limits: DecodeLimits, granted_bytes: int
) -> bytes | NeedsMemory | RequestError:
    """[height, width, channels] uint8 pixels, unless decoding fails or needs more memory than was granted."""
    try:
        return _decode_plain(data, framing, limits, granted_bytes) or _decode(data, framing, limits, granted_bytes)
    except RequestError as error:
        return RequestError(error.code, error.detail)  # Without its frames, which hold the image.
    except MemoryError:
        return RequestError("too_large", "the host has no memory to decode this image; send a smaller one")
    except Exception as error:  # On damaged input Pillow's plugins raise nearly every built-in type.
        return RequestError("damaged_image", f"the image is damaged or cut short ({error}); send it again")


def _decode_plain(data: bytes, framing: Framing, limits: DecodeLimits, granted_bytes: int) -> bytes | None:
    """The same pixels as `_decode` for the commonest kind of JPEG, without Pillow's file handling or unseen rows."""
    if framing.channels != 3 or not (frame := plain_frame(data)):
        return None
    width, height = frame.width, frame.height
    least_width, least_height = _least_size(framing.scaled_size(width, height))
    most_pixels = min(limits.max_pixels, min(granted_bytes, limits.memory_bytes) // _USUAL_BYTES_PER_PIXEL)
    if width * height > most_pixels or (width >= 2 * least_width and height >= 2 * least_height):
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
    image = open_image(data)
    width, height = image.size
    if width * height > limits.max_pixels:
        raise RequestError(
            "too_large",
            f"the image is {width} x {height} pixels and the limit is {limits.max_pixels}; "
            "send a smaller one, or raise --max-pixels",
        )
    is_jpeg = image.format in ("JPEG", "MPO")
    held_bytes, extent = 0, None
    if is_jpeg:
        sideways = orientation_of(image) >= 5
        wanted = framing.scaled_size(height, width)[::-1] if sideways else framing.scaled_size(width, height)
        held_bytes = _coefficient_bytes(image, data)
        # Nearest-neighbour sampling picks single source pixels, which reduced-scale decoding would average.
        drafted = image.draft(None, _least_size(wanted)) if framing.interpolation != "nearest" else None
        extent = drafted[1][2:] if drafted else None
    needed_bytes = held_bytes + image.width * image.height * _BYTES_PER_PIXEL.get(
        image.format or "", _USUAL_BYTES_PER_PIXEL
    )
    if needed_bytes > limits.memory_bytes:
        raise RequestError(
            "too_large",
            f"decoding this {width} x {height} {image.format} would take {needed_bytes >> 20} MiB and the limit is "
            f"{limits.memory_bytes >> 20} MiB; send a smaller one or a baseline JPEG, or raise --decode-memory",
        )
    if needed_bytes > granted_bytes:
        return NeedsMemory(needed_bytes)
    image.load()
    if not is_jpeg:
        width, height = image.size  # The TIFF decoder turns the image itself as it loads.
    across, down = extent or (width, height)
    orientation = orientation_of(image)
    image = _plain(image, "L" if framing.channels == 1 else "RGB")
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
        if orientation >= 5:
            width, height, across, down = height, width, down, across
    left, top, right, bottom = framing.box(width, height)
    return resize(image, (left * across, top * down, right * across, bottom * down), framing)


def orientation_of(image: Image.Image) -> int:
    with suppress(SyntaxError, ValueError, OSError, struct.error):  # Broken metadata does not spoil the pixels.
        if image.format not in ("JPEG", "MPO") or "exif" in image.info or "xmp" in image.info:
            value = image.getexif().get(ExifTags.Base.Orientation)
            return value if isinstance(value, int) and value in _TURNS else 1
    return 1


def _coefficient_bytes(image: Any, data: bytes) -> int:
    """A JPEG of several scans keeps two bytes for every sample until its last, whatever the output scale."""
    # If the first scan lacks a component, more scans follow.
    if not image.info.get("progressive") and components_in_first_scan(data) == image.layers:
        return 0
    samples = [across * down for _, across, down, _ in image.layer]
    return int(2 * image.width * image.height * sum(samples) / max(samples))


def _plain(image: Image.Image, mode: str) -> Image.Image:
    """Eight bits a channel, with transparency put on white."""
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.has_transparency_data:
        see_through = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(see_through, mask=see_through)
    return image if image.mode == mode else image.convert(mode)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
    import numpy as np

    values = np.asarray(image)
    top = float(np.nanmax(values))
    if image.mode == "F":
        white = 1.0 if top <= 1 else 255.0 if top <= 255 else max(top, 65535.0)
    else:
        white = max(top, 65535.0)
    scaled = np.nan_to_num(values.astype(np.float32), copy=False)
    scaled *= 255 / white
    scaled += 0.5
    if isinstance(key := image.info.get("transparency"), int):
        scaled[values == key] = 255
    return Image.fromarray(scaled.clip(0, 255, out=scaled).astype(np.uint8))
