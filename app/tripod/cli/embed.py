"""`tripod embed`."""

import json
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tripod import loop
from tripod.cli.images import FLAGS, FromList, ImagesArgument, RegionFlag, named_images, sources
from tripod.cli.options import settings_from, with_settings
from tripod.cli.output import check_writable, replacing
from tripod.devices.catalogue import only_entry
from tripod.errors import UserError
from tripod.inference.question import regions_from
from tripod.inference.service import Service
from tripod.inference.vectors import Vector, embed_all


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
        check_writable(output, ".npz")
        _check_replaceable(output)
    names, regions = named_images(images, from_list), regions_from(region or None, settings.max_images)

    async def work() -> list[Vector]:
        async with Service(settings, [only_entry(settings)]) as front:
            return await embed_all(front, names, sources(names), regions)

    if not (vectors := loop.run(work())):
        raise UserError("no image could be embedded; see the reasons above")
    if output:
        arrays: dict[str, Any] = {
            "names": [names[each.place] for each in vectors],
            "embeddings": [each.values for each in vectors],
            "devices": [each.device for each in vectors],
            **({"regions": [each.region for each in vectors]} if regions else {}),
        }
        with replacing(output) as path:
            np.savez(path, **arrays)
    for each in () if output else vectors:
        part = {"region": each.region} if regions else {}
        print(json.dumps({"name": names[each.place], **part, "device": each.device, "embedding": each.values.tolist()}))
    if failures := len(names) * (len(regions) or 1) - len(vectors):
        print(f"{failures} of {failures + len(vectors)} images failed", file=sys.stderr)
        raise typer.Exit(1)


def _check_replaceable(output: Path) -> None:
    """Raises `UserError` if the file holds anything but the arrays that this command writes."""
    if not output.exists() or not output.stat().st_size:
        return
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(output) as archive:
        if {Path(name).stem for name in archive.namelist()} - {"regions"} == {"names", "embeddings", "devices"}:
            return
    raise UserError(f"{output} exists, and tripod embed did not write it; move it away, or give -o another name")
