"""Finds image files: in folders, by globs, and in lists."""

import glob
import logging
import os
import re
import sys
from pathlib import Path

from tripod.errors import UserError
from tripod.images.signatures import format_of
from tripod.text import decode_text, read_text

log = logging.getLogger(__name__)

_SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm", ".png", ".pnm",
    ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{0,4}")
_MOST_NAMED = 5


def images_in(folder: Path) -> list[str]:
    """At any depth and through links, by name. Logs how many other files there are, and the first of them."""

    def unreadable(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise UserError(f"cannot read the folder {folder}: {error.strerror}; check its path and permissions")
        log.warning("Passing over the folder %s: %s", error.filename, error.strerror)

    images: list[str] = []
    others: list[str] = []
    seen, root = set(), Path(os.path.realpath(folder))
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        real = Path(os.path.realpath(parent))
        # What lies inside is found under its own name, and a link upwards would bring in the folder's neighbours.
        leads_back = parent != str(folder) and os.path.islink(parent) and (root in real.parents or real in root.parents)
        if real in seen or leads_back:
            log.info("Passing over %s, which leads back to %s", parent, real)
            folders.clear()
            continue
        seen.add(real)
        others += [os.path.join(parent, name, "") for name in sorted(folders) if name.startswith(".")]
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (os.path.join(parent, name) for name in sorted(names)):
            (images if _is_image(path) else others).append(path)
    if others:
        more = f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        named = ", ".join(others[:_MOST_NAMED])
        log.info("Passing over %d hidden or other files that are no images: %s%s", len(others), named, more)
    return images


def _is_image(path: str) -> bool:
    """By its extension or, where it has none, by its first bytes. macOS leaves hidden `._` twins of images."""
    name = os.path.basename(path)
    suffix = os.path.splitext(name)[1].lower()
    if name.startswith(".") or suffix in _SUFFIXES or _EXTENSION.fullmatch(suffix) or not os.path.isfile(path):
        return suffix in _SUFFIXES and not name.startswith(".")
    try:
        with open(path, "rb") as file:
            return format_of(file.read(64)) is not None
    except OSError:
        return True  # To be reported as unreadable.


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
