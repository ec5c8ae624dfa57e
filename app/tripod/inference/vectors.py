"""The embeddings of many files, for the commands that need them all at once."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tripod.errors import RequestError
from tripod.images.regions import Region
from tripod.inference.front import Front
from tripod.inference.output_options import OutputOptions
from tripod.inference.stream import Image, classify_all, head_for
from tripod.progress import progress_bar

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Vector:
    """The embedding of one image or region. `place` is the image's index among those that were given."""

    place: int
    region: Region | None
    device: str
    values: np.ndarray


async def embed_all(
    front: Front, names: Sequence[str], images: Iterable[Image], regions: tuple[Region, ...] = ()
) -> list[Vector]:
    """Return the embedding of each image or region. One that fails is logged and left out."""
    model, options = front.pinned(), OutputOptions(embed=True, regions=regions)
    head, found, place = await head_for(front, model, options), [], 0
    with progress_bar("Embedding", len(names)) as advance:
        async for results in classify_all(front, model, images, head, regions=regions):
            for region, result in zip(options.parts, results, strict=True):
                if isinstance(result, RequestError):
                    log.warning("Passing over %s: %s", names[place], result)
                elif isinstance(result.outcome, bytes):
                    found.append(Vector(place, region, result.device, np.frombuffer(result.outcome, "<f4")))
            advance(place := place + 1, len(names))
    return found
