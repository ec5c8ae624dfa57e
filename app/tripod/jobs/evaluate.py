"""Measures a model's accuracy on labelled images, or finds and saves the preprocessing that suits it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tripod import loop
from tripod.config import Settings
from tripod.errors import UserError
from tripod.evaluation import recipe_search
from tripod.evaluation.chance import interval
from tripod.evaluation.confusion import NONE_OF_THESE, Judged, by_class, confusion, mistakes
from tripod.evaluation.labelled import Example, examples_for, read_examples, read_labelled, require_labels
from tripod.evaluation.min_score import Threshold, threshold, thresholds_by_label, trade_off
from tripod.evaluation.rankings import Ranker, Ranking
from tripod.evaluation.report import Chart, Matrix, Page, with_interval
from tripod.inference.service import Service
from tripod.jobs.report import check_report, pictures_of, write_report
from tripod.jobs.versions import versioned_entry
from tripod.models.labels import OffsetMissing
from tripod.models.thresholds import OTHER_LABELS, Thresholds
from tripod.progress import progress_bar
from tripod.supervisor.routes import ServedModel
from tripod.text import user_path

log = logging.getLogger(__name__)


def measure_accuracy(settings: Settings, images: Path, report_path: Path | None = None) -> dict[str, Any]:
    """Judge the model as it is served, on each of its devices, and return the report of `tripod eval --json`."""
    check_report(report_path)
    return loop.run(_measure(settings, images, report_path))


def find_best_recipe(settings: Settings, images: Path, output: Path | None = None) -> dict[str, Any]:
    """Try the usual recipes on labelled images, and return a report of the five best.

    The best is saved in `output`, or else in the model's settings file.
    """
    return loop.run(_find(settings, images, output))


async def _measure(settings: Settings, images: Path, report_path: Path | None) -> dict[str, Any]:
    entry, labelled = versioned_entry(settings), require_labels(read_labelled(images))
    async with Service(settings, [entry]) as front:
        ranker = await Ranker.of(front, front.pinned())
        examples = examples_for(labelled, ranker.labels)
        devices = [placement.device.id for placement in ranker.model.answering]
        ranked = [await _rank_on(device_id, ranker, examples) for device_id in devices]
    if not all(ranked):
        raise UserError(f"none of the images of {images} could be classified; see the reasons above")
    first, labels = ranked[0], ranker.labels
    served = [ranker.judge(example.classes, each.served, each.best[0][1]) for example, each in first.items()]
    unfiltered = [ranker.judge(example.classes, each.best, 0) for example, each in first.items()]
    cells, common = confusion(served, labels), threshold(unfiltered)
    report = {
        "model": entry.name,
        "version": entry.version,
        "min_score": ranker.model.prepared.recipe.values.get("min_score"),
        "skipped": len(labelled.unlabelled),
        "devices": [
            {"device": device_id, "images": len(found), "failed": len(examples) - len(found)}
            | _accuracy(ranker, found, first)
            for device_id, found in zip(devices, ranked, strict=True)
        ],
        "confusion": cells,
        "by_class": by_class(cells),
        "mistakes": mistakes((str(example.path) for example in first), served, labels),
        "threshold": common and asdict(common),
        "threshold_by_label": _by_label(ranker, first, unfiltered, common),
    }
    if report_path:
        await write_report(settings, report_path, _page(report, entry.title, images, unfiltered))
    return report


async def _rank_on(device_id: str, ranker: Ranker, examples: Sequence[Example]) -> dict[Example, Ranking]:
    """Return the ranking of each example that one device could classify."""
    rankings = []
    with progress_bar(device_id, len(examples)) as advance:
        async for ranking in ranker.rank([each.path for each in examples], frozenset({device_id})):
            rankings.append(ranking)
            advance(len(rankings), len(examples))
    return {example: ranking for example, ranking in zip(examples, rankings, strict=True) if ranking}


def _accuracy(ranker: Ranker, found: Mapping[Example, Ranking], first: Mapping[Example, Ranking]) -> dict[str, Any]:
    """Return one device's accuracy as served, and how often its answer is that of the first device."""
    top_1 = top_5 = same = 0
    for example, ranking in found.items():
        judged = ranker.judge(example.classes, ranking.served, 0)
        top_1 += (is_right := judged.actual == judged.predicted)
        top_5 += is_right or any(index in example.classes for index, _ in ranking.served)
        same += example in first and ranker.judge((), first[example].served, 0).predicted == judged.predicted
    return {
        "top_1": top_1 / len(found),
        "top_1_interval": interval(top_1 / len(found), len(found)),
        "top_5": top_5 / len(found),
        "agreement": same / len(found),
    }


def _by_label(
    ranker: Ranker, found: Mapping[Example, Ranking], unfiltered: Sequence[Judged], common: Threshold | None
) -> dict[str, Any] | None:
    """Return a `min_score` table with its effect on these images, or None if no label gains from its own threshold."""
    if not (table := thresholds_by_label(unfiltered, ranker.labels, common.min_score if common else None)):
        return None
    # With no threshold for the other labels, an image that misses its own would just get its second best.
    table[OTHER_LABELS] = common.min_score if common else math.floor(100 * min(each.score for each in unfiltered)) / 100
    least = Thresholds.of(table).for_each(ranker.labels)
    answers = [
        ranker.judge(example.classes, passing, 0)
        for example, ranking in found.items()
        if (passing := [(index, score) for index, score in ranking.best if score >= least[index]])
    ]
    right = sum(each.actual == each.predicted for each in answers)
    effect = {"answered": len(answers) / len(found), "right": right / max(len(answers), 1)}
    if common and effect["answered"] <= common.answered and effect["right"] <= common.right:
        return None
    return {"min_score": table, **effect}


def min_score_text(setting: float | Mapping[str, float]) -> str:
    """Return the line that sets this `min_score` in a settings file."""
    import tomlkit

    if not isinstance(setting, Mapping):
        return f"min_score = {setting:g}"
    table = tomlkit.inline_table()
    table.update(setting)
    return f"min_score = {table.as_string()}"


def advice(report: Mapping[str, Any]) -> list[str]:
    """Return the suggested thresholds as sentences, for the terminal and for `--report`."""
    lines = [
        f"With {min_score_text(found['min_score'])}, it would answer for {found['answered']:.1%} of these images, and "
        f"{found['right']:.1%} of those answers would be right."
        for found in (report["threshold"], report["threshold_by_label"])
        if found
    ]
    if not lines:
        return ["No min_score would help: its wrong answers score as high as its right ones."]
    if not any(cell["actual"] == NONE_OF_THESE for cell in report["confusion"]):
        lines[-1] += f' Try that on images of none of its classes too, labelled "{NONE_OF_THESE}".'
    return lines


def _page(report: Mapping[str, Any], title: str, images: Path, unfiltered: Sequence[Judged]) -> Page:
    first, least = report["devices"][0], report["min_score"]
    left_out = {"failed": first["failed"], "skipped": report["skipped"]}
    return Page(
        title=f"{title} on {images}",
        summary=[
            ("images", str(first["images"]) + "".join(f", and {n} more {how}" for how, n in left_out.items() if n)),
            ("served with", "no min_score" if least is None else min_score_text(least)),
            *(
                ("accuracy", f"{with_interval(each['top_1'], each['top_1_interval'])} on {each['device']}")
                for each in report["devices"]
            ),
            *(("advice", line) for line in advice(report)),
        ],
        matrices=[Matrix(title="Confusion matrix", cells=report["confusion"], by_class=report["by_class"])],
        charts=[
            Chart(
                title="What min_score does",
                steps=trade_off(unfiltered),
                in_use=least if isinstance(least, float) else None,
            )
        ],
        pictures_title="Mistakes, worst first",
        pictures=pictures_of(report["mistakes"]),
    )


async def _find(settings: Settings, images: Path, output: Path | None) -> dict[str, Any]:
    entry = versioned_entry(settings)
    try:
        if (await entry.prepare()).words:
            raise UserError(f"{entry.name} has its library's own recipe already; leave --find-recipe out")
    except OffsetMissing:
        entry = replace(entry, overrides=(*entry.overrides, {"label_offset": 1}))
    async with Service(settings, [entry]) as front:
        model = front.pinned()
        examples = [each for each in read_examples(images, model.prepared.labels) if each.classes]
        if not examples:
            raise UserError(f"every image of {images} is {NONE_OF_THESE!r}; add some of the model's own classes")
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
