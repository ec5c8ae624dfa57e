"""What the commands that take any number of images share."""

import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from tripod.cli.options import DEVICE_FLAGS, MODEL_FLAGS
from tripod.errors import UserError
from tripod.images import files
from tripod.inference.stream import Image

log = logging.getLogger(__name__)

FLAGS = (*DEVICE_FLAGS, "fallback", *MODEL_FLAGS, "max_body", "max_pixels", "decode_memory", "request_timeout")

ImagesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="IMAGE...", help="Files, folders, globs, or - for standard input.")
]
FromList = Annotated[
    str | None, typer.Option(metavar="FILE", help="A file with a path on each line, or - for standard input.")
]
RegionFlag = Annotated[
    list[str] | None, typer.Option(metavar="X,Y,W,H", help="A part of each image, in pixels. May be repeated.")
]


def named_images(arguments: list[str] | None, from_list: str | None) -> list[str]:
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
    return (sys.stdin.buffer.read() if name == "-" else Path(name) for name in names)
