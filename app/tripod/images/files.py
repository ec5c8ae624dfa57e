"""Finds image files: in folders, by globs, and in lists."""

import glob
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tripod.errors import UserError
from tripod.text import decode_text, read_text

log = logging.getLogger(__name__)

_SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm", ".png", ".pnm",
    ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip


def images_in(folder: Path) -> Iterator[str]:
    """At any depth, by name, passing over hidden files such as the `._` twins that macOS leaves."""

    def unreadable(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise UserError(f"cannot read the folder {folder}: {error.strerror}; check its path and permissions")
        log.warning("Passing over the folder %s: %s", error.filename, error.strerror)

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in _SUFFIXES:
                yield os.path.join(parent, name)


def expand(argument: str) -> list[str]:
    """A name that matches nothing stays, to be reported as a missing file."""
    paths = [argument] if os.path.exists(argument) else sorted(glob.glob(argument, recursive=True)) or [argument]
    found = (each for path in paths for each in (images_in(Path(path)) if os.path.isdir(path) else [path]))
    return list(dict.fromkeys(found))


def listed(list_file: str) -> list[str]:
    """One path on each line, as it is from here or else from the list's own folder."""
    text = decode_text(sys.stdin.buffer.read(), "the list") if list_file == "-" else read_text(Path(list_file))
    lines = [line for line in text.split("\n") if line.strip()]
    return [near(line, [Path(), Path(list_file).parent]) for line in lines]


def near(name: str, folders: list[Path]) -> str:
    """Allows for stray spaces, Explorer's quotes, and backslashes."""
    tidy = name.strip().strip('"')
    for folder in folders:
        for spelling in (name, tidy, tidy.replace("\\", "/")):
            if os.path.exists(folder / spelling):
                return spelling if folder == Path() else str(folder / spelling)
    return tidy
