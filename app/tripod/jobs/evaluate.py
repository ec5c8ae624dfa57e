"""Measures a model's accuracy on labelled images, or finds and saves the preprocessing that suits it."""

import logging
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tripod import loop
from tripod.config import Settings
from tripod.errors import RequestError, UserError
from tripod.evaluation import recipe_search
from tripod.evaluation.confusion import Judged, confusion, threshold
from tripod.evaluation.labelled import Example, read_examples
from tripod.inference.front import Front
from tripod.inference.heads import Head
from tripod.inference.output_options import OutputOptions
from tripod.inference.service import Service
from tripod.inference.stream import classify_all, head_for
from tripod.models.labels import OffsetMissing
from tripod.progress import progress_bar
from tripod.supervisor.catalogue import only_entry
from tripod.supervisor.routes import Placement, ServedModel
from tripod.text import user_path

log = logging.getLogger(__name__)


def measure_accuracy(settings: Settings, images: Path) -> dict[str, Any]:
    """Classify labelled images on each of the model's devices, and return the report of `tripod eval --json`."""
    return loop.run(_measure(settings, images))


def find_best_recipe(settings: Settings, images: Path, output: Path | None = None) -> dict[str, Any]:
    """Try the usual recipes on labelled images, and return a report of the five best.

    The best is saved in `output`, or else in the model's settings file.
    """
    return loop.run(_find(settings, images, output))


async def _measure(settings: Settings, images: Path) -> dict[str, Any]:
    entry = only_entry(settings)
    async with Service(settings, [entry]) as front:
        model = front.pinned()
        head = await head_for(front, model, OutputOptions(min_score=-math.inf))
        examples = read_examples(images, head.labels)
        placements = model.answering
        ranked = [await _best_five(front, model, head, placement, examples) for placement in placements]
    answers = [[indices for indices, _ in each] for each in ranked]
    rows = []
    for placement, found in zip(placements, answers, strict=True):
        judged = [
            (best, example.classes, first)
            for best, example, first in zip(found, examples, answers[0], strict=True)
            if best
        ]
        if not judged:
            raise UserError(f"none of the images of {images} could be classified; see the reasons above")
        rows.append(
            {
                "device": placement.device.id,
                "images": len(judged),
                "failed": len(examples) - len(judged),
                "top_1": sum(best[0] in classes for best, classes, _ in judged) / len(judged),
                "top_5": sum(not classes.isdisjoint(best) for best, classes, _ in judged) / len(judged),
                "agreement": sum(best[:1] == first[:1] for best, _, first in judged) / len(judged),
            }
        )
    first = [
        Judged(best[0] if best[0] in example.classes else min(example.classes), best[0], scores[0])
        for (best, scores), example in zip(ranked[0], examples, strict=True)
        if best
    ]
    advice = asdict(suggested) if (suggested := threshold(first)) else None
    return {"model": entry.name, "devices": rows, "confusion": confusion(first, head.labels), "threshold": advice}


async def _best_five(
    front: Front, model: ServedModel, head: Head, placement: Placement, examples: list[Example]
) -> list[tuple[list[int], list[float]]]:
    """Return each example's five best classes and their scores on one device. Both are empty if the image failed."""
    device_id = placement.device.id
    found: list[tuple[list[int], list[float]]] = []
    with progress_bar(device_id, len(examples)) as advance:
        async for (result,) in classify_all(
            front, model, (each.path for each in examples), head, frozenset({device_id})
        ):
            if isinstance(result, RequestError):
                log.warning("%s: %s", examples[len(found)].path, result)
                found.append(([], []))
            elif isinstance(result.outcome, tuple):
                found.append(result.outcome)
            advance(len(found), len(examples))
    return found


async def _find(settings: Settings, images: Path, output: Path | None) -> dict[str, Any]:
    entry = only_entry(settings)
    try:
        if (await entry.prepare()).words:
            raise UserError(f"{entry.name} has its library's own recipe already; leave --find-recipe out")
    except OffsetMissing:
        entry = replace(entry, overrides=(*entry.overrides, {"label_offset": 1}))
    async with Service(settings, [entry]) as front:
        model = front.pinned()
        examples = read_examples(images, model.prepared.labels)
        with progress_bar("Trying recipes", None) as advance:
            candidates = await recipe_search.search(front, model, examples, advance)
    if not candidates[0].top_1:
        raise UserError("no recipe gets any image right; check that the labels are this model's, and in its order")
    path = _save(model, candidates[0].settings, output)
    recipes = [
        {"top_1": each.top_1, "likelihood": each.likelihood, "settings": each.settings} for each in candidates[:5]
    ]
    return {"model": entry.name, "written": str(path), "recipes": recipes}


def _save(model: ServedModel, values: dict[str, Any], output: Path | None) -> Path:
    """Write a recipe's settings to `output` or to the model's settings file, and return that file's path."""
    from tripod.models.settings_file import write_settings

    source, location = model.prepared.source, user_path(model.entry.location)
    if location.exists():
        own = location / "tripod.toml" if location.is_dir() else location.with_suffix(".toml")
        path = output or source.settings_path or own
        write_settings(path, values)
        log.info("Wrote the best recipe to %s", path)
    else:  # The hub's cache is not ours to write in.
        path = output or Path(f"{model.name}.toml")
        write_settings(path, {"source": model.entry.location, **values}, table=model.name)
        log.info("Wrote the best recipe to %s; use it with: tripod serve --config %s", path, path)
    return path
