"""Opens an image with the one decoder that its bytes call for, or says what it is instead."""

import io

from PIL import Image, UnidentifiedImageError

from tripod.errors import RequestError
from tripod.images.signatures import format_of, is_file_name, is_playlist, is_url

# Limits are checked in `decode.py`, where a JPEG's reduced-scale decoding is taken into account.
Image.MAX_IMAGE_PIXELS = None

_SUPPORTED = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF or PPM"
_VIDEOS = "MP4, MOV, AVI, MKV or WebM"
_USE_BINARY = "send the file's bytes, with curl --data-binary @FILE or -F image=@FILE"


class UnusualTiff(Exception):
    """The file is a TIFF that Pillow cannot be trusted with, so `tiff.Tiff` must read it."""


def open_image(data: bytes) -> Image.Image:
    """Open an image, and read only its header. Raises `RequestError` if the bytes are no image."""
    if not data:
        raise RequestError("empty_image", f"the image has no bytes; {_USE_BINARY}")
    name = format_of(data)
    if _mangled_by_curl(data, name):
        raise RequestError("damaged_image", f"the image lost bytes on the way, as happens with curl -d; {_USE_BINARY}")
    if name is None:
        raise RequestError("not_an_image", _what_it_is(data))
    if name == "TIFF":
        from tripod.images.tiff import open_plain

        if (image := open_plain(data)) is None:
            raise UnusualTiff
        return image
    if name == "HEIF" and name not in Image.OPEN:
        import pi_heif

        pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
    try:
        return Image.open(io.BytesIO(data), formats=[name])
    except UnidentifiedImageError as error:
        raise RequestError(
            "damaged_image", f"this {name} file's header is damaged or cut short; send it again"
        ) from error


def _mangled_by_curl(data: bytes, name: str | None) -> bool:
    """Recognise an image that was sent with `curl -d`, which drops the zero bytes that every header has."""
    looks_like_one = name not in (None, "PPM") or data.startswith((b"\x89PNG", b"RIFF", b"ftyp", b"II*", b"MM*"), 0, 8)
    return looks_like_one and b"\0" not in data[:256] and b"\n" not in data[:256]


def _what_it_is(data: bytes) -> str:
    start = data[:200].lstrip().lower()
    if is_url(data):
        return f"this is a URL, and the server never fetches one; download it and {_USE_BINARY}"
    if is_file_name(data):
        return f"this is a file's name and not its contents; {_USE_BINARY}"
    if is_playlist(data):
        return "this is a playlist, and Tripod never opens the files or URLs that one names; send the video itself"
    if start.startswith((b"<svg", b"<?xml")):
        return f"this is SVG or other XML; convert it to {_SUPPORTED}"
    if start.startswith(b"<"):
        return "this is a web page, perhaps an error page saved in the image's place; download the image again"
    return f"these bytes are not {_SUPPORTED}, nor a video in {_VIDEOS}; convert the file, or {_USE_BINARY}"
