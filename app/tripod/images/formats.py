"""Recognises an image by its bytes and opens it with that one decoder."""

import io
import re

from PIL import Image, UnidentifiedImageError

from tripod.errors import RequestError

# Limits are checked in `decode.py`, where a JPEG's reduced-scale decoding is taken into account.
Image.MAX_IMAGE_PIXELS = None

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "PPM": rb"P[1-6]\s+[\d#]",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,8}?avi[fs])",
    "HEIF": rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), p) for name, p in _SIGNATURES.items()), re.DOTALL)
_SUPPORTED = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF or PPM"
_FILE_NAME = re.compile(rb"@?[^\0\n<>{}]{1,1000}\.(jpe?g|png|webp|avif|hei[cf]|gif|bmp|tiff?|ppm)=?\s*", re.IGNORECASE)
_USE_BINARY = "send the file's bytes, with curl --data-binary @FILE or -F image=@FILE"


def format_of(data: bytes) -> str | None:
    found = _SIGNATURE.match(data)
    return found.lastgroup if found else None


def open_image(data: bytes) -> Image.Image:
    """Reads the header only."""
    if not data:
        raise RequestError("empty_image", f"the image has no bytes; {_USE_BINARY}")
    name = format_of(data)
    if _mangled_by_curl(data, name):
        raise RequestError("damaged_image", f"the image lost bytes on the way, as happens with curl -d; {_USE_BINARY}")
    if name is None:
        raise RequestError("not_an_image", _what_it_is(data))
    if name == "HEIF" and name not in Image.OPEN:
        import pi_heif

        pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
    try:
        return Image.open(io.BytesIO(data), formats=[name])
    except UnidentifiedImageError as error:
        raise RequestError("damaged_image", f"this {name} file's header is damaged or cut short; send it again") from error


def _mangled_by_curl(data: bytes, name: str | None) -> bool:
    """`curl -d` drops line breaks and zero bytes, and every binary image format has zeros in its header."""
    looks_like_one = name not in (None, "PPM") or data.startswith((b"\x89PNG", b"RIFF", b"ftyp", b"II*", b"MM*"), 0, 8)
    return looks_like_one and b"\0" not in data[:256] and b"\n" not in data[:256]


def _what_it_is(data: bytes) -> str:
    start = data[:200].lstrip().lower()
    if start.startswith((b"http://", b"https://", b"file://")):
        return f"this is a URL, and the server never fetches one; download it and {_USE_BINARY}"
    if _FILE_NAME.fullmatch(data):
        return f"this is a file's name and not its contents; {_USE_BINARY}"
    if start.startswith((b"<svg", b"<?xml")):
        return f"this is SVG or other XML; convert it to {_SUPPORTED}"
    if start.startswith(b"<"):
        return "this is a web page, perhaps an error page saved in the image's place; download the image again"
    return f"these bytes are not {_SUPPORTED}; convert the image, or {_USE_BINARY}"
