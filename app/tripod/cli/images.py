"""The arguments and flags of the commands that take any number of images."""

from typing import Annotated

import typer

from tripod.cli.options import DEVICE_FLAGS, MODEL_FLAGS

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
