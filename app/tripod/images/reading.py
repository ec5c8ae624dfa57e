"""Reads an image's file from disk, within a limit on its size."""

from pathlib import Path

from tripod.errors import RequestError
from tripod.images.signatures import HEAD_BYTES, VIDEO_SUFFIXES, video_format_of
from tripod_backends.toolkit import size_text


def is_video_file(path: Path) -> bool:
    """Return whether a path names an ordinary file that is a video by both its name and its first bytes."""
    if not path.name.lower().endswith(VIDEO_SUFFIXES):
        return False
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return video_format_of(file.read(HEAD_BYTES)) is not None
    except (OSError, ValueError):
        return False  # `read_file` reports the cause.


def read_file(path: Path, max_bytes: int) -> bytes | RequestError:
    """Return the file's bytes, or the error that becomes its result."""
    try:
        with path.open("rb") as file:
            # Asking for the limit itself would allocate that much for every file.
            data = file.read(min(max_bytes + 1, path.stat().st_size or max_bytes + 1))
    except (OSError, ValueError) as error:
        return RequestError("bad_request", f"cannot read the file: {getattr(error, 'strerror', error)}; check its path")
    if len(data) > max_bytes:
        return RequestError("too_large", f"the file is over {size_text(max_bytes)}; shrink it, or raise --max-body")
    return data or RequestError("empty_image", "the file is empty; copy it again")
