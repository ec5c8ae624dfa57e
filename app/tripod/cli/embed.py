"""`tripod embed`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.images import FLAGS, FromList, ImagesArgument, RegionFlag
from tripod.cli.options import settings_from, with_settings
from tripod.inference.output_options import regions_from
from tripod.jobs.embed import check_output, embed_files, save_embeddings
from tripod.jobs.inputs import named_images


@with_settings(*FLAGS)
def embed(
    images: ImagesArgument = None,
    model: Annotated[str | None, typer.Option(help="A file, folder or hub id: a backbone or a classifier.")] = None,
    from_list: FromList = None,
    region: RegionFlag = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.npz", help="Write names, embeddings and devices for numpy."),
    ] = None,
    **flags: Any,
) -> None:
    """Give each image a vector of unit length, as JSON lines or in a file. If one fails, the exit status is 1.

    \b
    Example:
      tripod embed photos/ --model facebook/dinov2-small -o photos.npz
    """
    settings = settings_from(flags, model=[model] if model else None)
    if output:
        check_output(output)
    names, regions = named_images(images, from_list), regions_from(region or None, settings.max_images)
    vectors = embed_files(settings, names, regions)
    if output:
        save_embeddings(output, names, vectors)
    for each in () if output else vectors:
        part = {"region": each.region} if regions else {}
        print(json.dumps({"name": names[each.place], **part, "device": each.device, "embedding": each.values.tolist()}))
    if failures := len(names) * (len(regions) or 1) - len(vectors):
        print(f"{failures} of {failures + len(vectors)} images failed", file=sys.stderr)
        raise typer.Exit(1)
