"""The arguments and flags of the commands that take any number of images."""

import sys
from typing import Annotated, NoReturn

import typer

from tripod.cli.options import DEVICE_FLAGS, MODEL_FLAGS
from tripod.jobs.run import Counts

FLAGS = (
    *DEVICE_FLAGS,
    "fallback",
    *MODEL_FLAGS,
    "max_body",
    "max_pixels",
    "decode_memory",
    "max_duration",
    "request_timeout",
)

ImagesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="IMAGE...", help="Files, folders, tar or zip archives, globs, or - for standard input."),
]
FromList = Annotated[
    str | None, typer.Option(metavar="FILE", help="A file with a path on each line, or - for standard input.")
]
RegionFlag = Annotated[
    list[str] | None, typer.Option(metavar="X,Y,W,H", help="A part of each image, in pixels. May be repeated.")
]
TilesFlag = Annotated[
    str | None, typer.Option(metavar="auto|3x2", help="Cover each image with overlapping regions, columns by rows.")
]
FramesFlag = Annotated[
    str | None, typer.Option(metavar="all", help="Take every page or frame, and not only the first.")
]
EveryFlag = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Take a frame of each video or animation this often.")
]
CombineFlag = Annotated[
    str | None, typer.Option(metavar="max|mean", help="Give one result for each file, from its tiles and frames.")
]
ResumeFlag = Annotated[bool, typer.Option("--resume", help="Carry on with the file that -o names.")]
ShardFlag = Annotated[
    str | None, typer.Option(metavar="I/N", help="Take only the Ith of N parts of the images, counted from 0.")
]


def exit_after(counts: Counts) -> NoReturn:
    """End the command, with the status 1 if any image failed."""
    if counts.failures:
        print(f"{counts.failures} of {counts.images} images failed", file=sys.stderr)
    raise typer.Exit(min(counts.failures, 1))
