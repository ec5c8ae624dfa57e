"""Reads a JPEG's size and layout from its markers, without decoding it."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_BASELINE_FRAME, _START_OF_SCAN = 0xC0, 0xDA
_END_OF_IMAGE = b"\xff\xd9"
# Bytes after 0xFF that start no segment with a length: stuffing, TEM, restarts, the image's two ends, and fill.
_BARE = frozenset({0x00, 0x01, *range(0xD0, 0xDA), 0xFF})
# Tables, the restart interval, comments, and all application data but APP1, whose EXIF or XMP may turn the image.
_PLAIN = frozenset({0xC4, 0xDB, 0xDD, 0xFE, 0xE0, *range(0xE2, 0xF0)})
_APP1, _ADOBE = 0xE1, 0xEE
# Adobe's segment can say that the colours are not YCbCr, which a device's decoder need not heed.
_FOR_DEVICES = (_PLAIN | {_APP1}) - {_ADOBE}
_FILLINGS = bytes(range(0x21, 0xFF, 7)), bytes(range(0xEB, 0, -7))
_MOST_DEVICE_PIXELS = 1 << 24
# With the pixel limit, this bounds the longer side, and so the size of a device's tables of filter weights.
_MOST_DEVICE_ASPECT = 4


class Frame(NamedTuple):
    """An image's size, and where in the file its height is."""

    width: int
    height: int
    height_offset: int


def _first_scan(data: bytes) -> int | None:
    """Read the header up to the first scan, passing over stray bytes as libjpeg does. Returns None if it has none."""
    at = 2
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 4:
        marker = data[at + 1]
        if marker == _START_OF_SCAN:
            return at
        at += 1 if marker in _BARE else 2 + int.from_bytes(data[at + 2 : at + 4])
    return None


def components_in_first_scan(data: bytes) -> int | None:
    return None if (at := _first_scan(data)) is None else data[at + 4]


def endings(data: bytes, components: int) -> Iterator[bytes]:
    """Return two completed copies of a JPEG that lacks its end marker, each padded with different bytes.

    If no pixel is missing, both decode alike. No copy is returned if a whole scan is missing, since no padding would
    show that.
    """
    at, finished = _first_scan(data) or len(data), 0
    while 0 <= at < len(data) - 4 and len(tail := data[(end := at + 5 + 2 * data[at + 4]) : end + 3]) == 3:
        first, last, bits = tail
        finished += data[at + 4] * (last - first + 1) * (bits & 15 == 0)
        at = data.find(b"\xff\xda", at + 2)
    if finished >= 64 * components and not data.endswith(_END_OF_IMAGE):
        for filling in _FILLINGS:
            restarts = b"".join(bytes([0xFF, 0xD0 + number]) + filling for number in range(8))
            yield data.removesuffix(b"\xff") + filling + restarts + _END_OF_IMAGE


def plain_frame(data: bytes, allowed: frozenset[int] = _PLAIN) -> Frame | None:
    """Return the frame header of an upright, three-colour JPEG with one scan, or None for any other file.

    The size becomes that of libjpeg's output buffer, so nothing is accepted that libjpeg could read another way.
    """
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame = 2, None
    while at + 10 <= len(data):
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF or length < 2:
            break
        if marker == _START_OF_SCAN:
            return frame if data[at + 4] == 3 else None
        if marker == _BASELINE_FRAME and frame is None:
            bits, height, width, components = struct.unpack_from(">BHHB", data, at + 4)
            if (bits, components) != (8, 3) or not (width and height):
                break
            frame = Frame(width, height, at + 5)
        elif marker not in allowed:
            break
        at += 2 + length
    return None


def device_frame(data: bytes, max_pixels: int = _MOST_DEVICE_PIXELS) -> Frame | None:
    """Return the frame header of a JPEG that a device may decode, or else None.

    A file that is cut short is left to the CPU, since a device might not notice the damage.
    """
    if not (data.endswith(_END_OF_IMAGE) and (frame := plain_frame(data, _FOR_DEVICES))):
        return None
    short, long = sorted(frame[:2])
    return (
        frame if short * long <= min(max_pixels, _MOST_DEVICE_PIXELS) and long <= _MOST_DEVICE_ASPECT * short else None
    )


def without_exif(data: bytes) -> bytes:
    """Removes the EXIF and XMP segments of a file that `device_frame` accepts, so that no decoder turns the image."""
    view, at = memoryview(data), 2
    kept = [view[:at]]
    while data[at + 1] != _START_OF_SCAN:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] != _APP1:
            kept.append(view[at:end])
        at = end
    return b"".join([*kept, view[at:]])


def top_rows(data: bytes, frame: Frame, rows: int) -> tuple[bytes, int]:
    """Shorten a JPEG to about its first `rows` rows, so that libjpeg skips the rest. Returns it and its height.

    A file that may be cut short is left whole, since only decoding it to the end would show that.
    """
    height = rows + 1  # Subsampled colour is interpolated from the row below.
    if height >= frame.height or not data.endswith(_END_OF_IMAGE):
        return data, frame.height
    view, at = memoryview(data), frame.height_offset
    return b"".join((view[:at], height.to_bytes(2), view[at + 2 :])), height
