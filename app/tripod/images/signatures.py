"""Recognises images and videos by their first bytes, with no decoder loaded."""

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
# By the names of FFmpeg's demuxers. Canon's raw photos have the brand crx, and old QuickTime files have no brand.
_VIDEO_SIGNATURE = re.compile(
    rb"(?P<mov>\0...(?:ftyp(?!crx )|moov|wide|free|skip|pnot)|....mdat)"
    rb"|(?P<matroska>\x1a\x45\xdf\xa3)|(?P<avi>RIFF....AVI )",
    re.DOTALL,
)
_PLAYLIST = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:#EXTM3U|ffconcat |\[playlist\]|v=0\s|(?:<\?xml[^>]*>\s*)?<MPD)")
_FILE_NAME = re.compile(
    rb"@?[^\0\n<>{}]{1,1000}\.(jpe?g|png|webp|avif|hei[cf]|gif|bmp|tiff?|ppm|mp4|mov|avi|mkv|webm)=?\s*", re.IGNORECASE
)

HEAD_BYTES = 64
"""How much of a file's start is needed to recognise it."""
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")


def format_of(data: bytes) -> str | None:
    found = _SIGNATURE.match(data)
    return found.lastgroup if found else None


def video_format_of(data: bytes) -> str | None:
    """Return the name of FFmpeg's demuxer for a video. AVIF and HEIC images begin like MP4, and are no videos."""
    found = _VIDEO_SIGNATURE.match(data)
    return found.lastgroup if found and not format_of(data) else None


def is_image_or_video(data: bytes) -> bool:
    return bool(format_of(data) or video_format_of(data))


def is_playlist(data: bytes) -> bool:
    """Return whether this is text that names other files or streams: HLS, DASH, PLS, SDP or FFmpeg's concat list."""
    return _PLAYLIST.match(data, 0, 512) is not None


def is_url(data: bytes) -> bool:
    return data[:200].lstrip().lower().startswith((b"http://", b"https://", b"file://"))


def is_file_name(data: bytes) -> bool:
    return _FILE_NAME.fullmatch(data) is not None
