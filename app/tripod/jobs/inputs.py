"""The images that a job reads: files, folders, globs, lists of paths and standard input."""

import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from tripod.errors import UserError
from tripod.images import files
from tripod.inference.stream import Image

log = logging.getLogger(__name__)


def named_images(arguments: list[str] | None, from_list: str | None) -> list[str]:
    """Expand folders and globs, and add the paths in the file `from_list`. The name `-` stands for standard input."""
    names = [name for argument in arguments or () for name in files.expand(argument)]
    if from_list == "-" and "-" in names:
        raise UserError("standard input cannot hold both an image and the list; give one of them as a file")
    names += files.listed(from_list) if from_list else []
    if not names:
        raise UserError("there is no image to classify; name files or a folder that holds some, or use --from-list")
    if odd := [name for name in names if name != name.encode(errors="replace").decode()]:
        log.warning(
            "%d file names are not UTF-8, such as %s. Such a byte is written as \\xNN, and in JSON as \\udcNN",
            len(odd),
            odd[0],
        )
    return names


def sources(names: Iterable[str]) -> Iterator[Image]:
    """Yield the path for each name, or the bytes of standard input for `-`."""
    return (sys.stdin.buffer.read() if name == "-" else Path(name) for name in names)
