"""Computes the embeddings of many images, and saves them for numpy."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tripod import loop
from tripod.config import Settings
from tripod.errors import UserError
from tripod.images.regions import Region
from tripod.inference.service import Service
from tripod.inference.vectors import Vector, embed_all
from tripod.jobs.inputs import sources
from tripod.jobs.output_files import check_writable, replacing
from tripod.supervisor.catalogue import only_entry


def embed_files(settings: Settings, names: list[str], regions: tuple[Region, ...] = ()) -> list[Vector]:
    """Return a vector for each image, or for each of its regions. An image that fails is logged and left out."""

    async def work() -> list[Vector]:
        async with Service(settings, [only_entry(settings)]) as front:
            return await embed_all(front, names, sources(names), regions)

    if not (vectors := loop.run(work())):
        raise UserError("no image could be embedded; see the reasons above")
    return vectors


def check_output(output: Path) -> None:
    """Raise `UserError` if `output` cannot be written, or holds anything but the arrays of `save_embeddings`."""
    check_writable(output, ".npz")
    if not output.exists() or not output.stat().st_size:
        return
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(output) as archive:
        if {Path(name).stem for name in archive.namelist()} - {"regions"} == {"names", "embeddings", "devices"}:
            return
    raise UserError(f"{output} exists, and tripod embed did not write it; move it away, or give -o another name")


def save_embeddings(output: Path, names: list[str], vectors: list[Vector]) -> None:
    """Write what `embed_files` returned for `names` as an .npz file. Call `check_output` before computing them."""
    arrays: dict[str, Any] = {
        "names": [names[each.place] for each in vectors],
        "embeddings": [each.values for each in vectors],
        "devices": [each.device for each in vectors],
    }
    if any(each.region for each in vectors):
        arrays["regions"] = [each.region for each in vectors]
    with replacing(output) as path:
        np.savez(path, **arrays)
