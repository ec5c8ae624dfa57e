"""Finds image files: in folders, by globs, and in lists."""

import glob
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tripod.errors import UserError
from tripod.images.signatures import VIDEO_SUFFIXES, format_of
from tripod.text import decode_text, read_text

log = logging.getLogger(__name__)

_SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm", ".png", ".pnm",
    ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{0,4}")
_MOST_NAMED = 5


class PassedOver:
    """Counts the files that are no images, and keeps the names of the first few for the log."""

    def __init__(self) -> None:
        self._count = 0
        self._first: list[str] = []

    def add(self, name: str) -> None:
        self._count += 1
        if self._count <= _MOST_NAMED:
            self._first.append(name)

    def log(self) -> None:
        if self._count:
            more = f" and {self._count - _MOST_NAMED} more" * (self._count > _MOST_NAMED)
            named = ", ".join(self._first)
            log.info("Passing over %d hidden or other files that are no images: %s%s", self._count, named, more)


def images_in(folder: Path) -> list[str]:
    """Return a folder's images, at any depth and through links, in order of name. The other files are logged."""
    return [*walk(folder, is_image)]


def walk(folder: Path, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    """Yield the wanted files of a folder, at any depth and through links, in order of name. The others are logged."""

    def unreadable(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise UserError(f"cannot read the folder {folder}: {error.strerror}; check its path and permissions")
        log.warning("Passing over the folder %s: %s", error.filename, error.strerror)

    others, seen, root = PassedOver(), set(), Path(os.path.realpath(folder))
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        real = Path(os.path.realpath(parent))
        # What lies inside is found under its own name, and a link upwards would bring in the folder's neighbours.
        leads_back = parent != str(folder) and os.path.islink(parent) and (root in real.parents or real in root.parents)
        if real in seen or leads_back:
            log.info("Passing over %s, which leads back to %s", parent, real)
            folders.clear()
            continue
        seen.add(real)
        for name in sorted(name for name in folders if name.startswith(".")):
            others.add(os.path.join(parent, name, ""))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (os.path.join(parent, name) for name in sorted(names)):
            if is_wanted(path):
                yield path
            else:
                others.add(path)
    others.log()


def has_image_name(name: str) -> bool | None:
    """Judge a file by its extension. Returns None if it has none. macOS leaves hidden `._` twins of images."""
    suffix = os.path.splitext(name)[1].lower()
    if name.startswith(".") or suffix in _SUFFIXES or _EXTENSION.fullmatch(suffix):
        return suffix in _SUFFIXES and not name.startswith(".")
    return None


def has_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES) and not name.startswith(".")


def is_image(path: str) -> bool:
    """Judge a file by its extension or, where it has none, by its first bytes."""
    if (by_name := has_image_name(os.path.basename(path))) is not None or not os.path.isfile(path):
        return bool(by_name)
    try:
        with open(path, "rb") as file:
            return format_of(file.read(64)) is not None
    except OSError:
        return True  # To be reported as unreadable.


def expand(argument: str) -> list[str]:
    """Return the files that a path, folder or glob names. A name that matches nothing stays, to be reported."""
    paths = [argument] if os.path.exists(argument) else sorted(glob.glob(argument, recursive=True)) or [argument]
    found = (each for path in paths for each in (images_in(Path(path)) if os.path.isdir(path) else [path]))
    return list(dict.fromkeys(found))


def listed(list_file: str) -> list[str]:
    """Read a file with a path on each line. Each path is tried from here, and then from the list's own folder."""
    text = decode_text(sys.stdin.buffer.read(), "the list") if list_file == "-" else read_text(Path(list_file))
    lines = [line for line in text.split("\n") if line.strip()]
    return [near(line, [Path(), Path(list_file).parent]) for line in lines]


def near(name: str, folders: list[Path]) -> str:
    """Find a named file in one of the `folders`, allowing for stray spaces, Explorer's quotes and backslashes."""
    tidy = name.strip().strip('"')
    for folder in folders:
        for spelling in (name, tidy, tidy.replace("\\", "/")):
            if os.path.exists(folder / spelling):
                return spelling if folder == Path() else str(folder / spelling)
    return tidy
