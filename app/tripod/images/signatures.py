"""Recognises images by their bytes, with no decoder loaded."""

import re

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
_FILE_NAME = re.compile(rb"@?[^\0\n<>{}]{1,1000}\.(jpe?g|png|webp|avif|hei[cf]|gif|bmp|tiff?|ppm)=?\s*", re.IGNORECASE)


def format_of(data: bytes) -> str | None:
    found = _SIGNATURE.match(data)
    return found.lastgroup if found else None


def is_url(data: bytes) -> bool:
    return data[:200].lstrip().lower().startswith((b"http://", b"https://", b"file://"))


def is_file_name(data: bytes) -> bool:
    return _FILE_NAME.fullmatch(data) is not None
