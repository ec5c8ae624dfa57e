"""Runs two models on the same images, and reports what changed, whether for the better, and how fast each is."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tripod import loop
from tripod.config import Settings
from tripod.errors import UserError
from tripod.evaluation.comparison import Pair, SharedClasses, compared, missed_gates
from tripod.evaluation.confusion import NONE_OF_THESE, Judged, confusion
from tripod.evaluation.labelled import Labelled, read_labelled, require_labels
from tripod.evaluation.min_score import trade_off
from tripod.evaluation.rankings import Ranker, Ranking
from tripod.evaluation.report import Chart, Matrix, Page, Picture, with_interval
from tripod.images.files import expand
from tripod.inference.front import Front
from tripod.inference.heads import caveats
from tripod.inference.output_options import OutputOptions
from tripod.inference.service import Service
from tripod.jobs.report import answer_text, check_report, write_report
from tripod.jobs.versions import versioned_entry
from tripod.progress import progress_bar
from tripod.supervisor.catalogue import Entry
from tripod.supervisor.routes import listing
from tripod.text import nearest

log = logging.getLogger(__name__)

_SIDES = ("old", "new")
_TABLES = (".csv", ".tsv", ".txt")
# The models take turns with this many images, so that a busy host slows both alike.
_FEWEST_IN_TURN, _MOST_IN_TURN, _TURNS = 16, 1024, 6
_SIGNIFICANCE = 0.05
_NEEDS_LABELS = "--max-drop needs labelled images; give a folder for each class or a CSV file"


@dataclass(slots=True)
class _Run:
    """One model's rankings of the images so far, and the time that they took."""

    ranker: Ranker
    rankings: list[Ranking | None] = field(default_factory=list)
    seconds: float = 0


def compare_models(
    settings: Settings,
    old: str,
    new: str,
    images: Sequence[str],
    *,
    use_labels: bool = True,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    report_path: Path | None = None,
) -> dict[str, Any]:
    """Return the report of `tripod compare --json`. `old` and `new` are sources, or FOLDER@VERSION.

    `images` are files, folders and globs. A single folder or CSV file may give labels, unless `use_labels` is false.
    """
    for flag, gate in (("--min-agreement", min_agreement), ("--max-drop", max_drop)):
        if gate is not None and not 0 <= gate <= 1:
            raise UserError(f"{flag} is {gate:g}; give a share from 0 to 1, such as 0.05 for 5%")
    check_report(report_path)
    entries = [_entry(settings, source, side) for source, side in zip((old, new), _SIDES, strict=True)]

    async def work() -> dict[str, Any]:
        labelled, names = _read(images, use_labels)
        if max_drop is not None and not labelled:
            raise UserError(_NEEDS_LABELS)
        async with Service(settings, entries) as front:
            runs = [_Run(await _ranker(front, entry)) for entry in entries]
            classes = SharedClasses(*(run.ranker.labels for run in runs))
            if not {*classes.places[0]} & {*classes.places[1]}:
                log.warning("The two models have no label in common; give both their labels in their settings files")
            actual = _true_classes(labelled, classes) if labelled else {}
            if max_drop is not None and not actual:
                raise UserError(_NEEDS_LABELS)
            names = [*actual] or names
            await _take_turns(runs, [*map(Path, names)])
        answered = [
            (name, (first, second))
            for name, first, second in zip(names, runs[0].rankings, runs[1].rankings, strict=True)
            if first and second
        ]
        if not answered:
            raise UserError("none of the images could be classified; see the reasons above")
        pairs = [_pair(name, both, classes, actual.get(name, frozenset())) for name, both in answered]
        report = {
            **{side: _described(source, run) for side, source, run in zip(_SIDES, (old, new), runs, strict=True)},
            "speedup": runs[0].seconds / runs[1].seconds,
            "failed": len(names) - len(pairs),
            "skipped": len(labelled.unlabelled) if labelled and actual else 0,
            **compared(pairs, classes),
        }
        report["missed"] = missed_gates(report, min_agreement, max_drop)
        if report_path:
            await write_report(settings, report_path, _page(report, pairs, [both for _, both in answered], classes))
        return report

    return loop.run(work())


def _entry(settings: Settings, source: str, side: str) -> Entry:
    entry = versioned_entry(settings.model_copy(update={"model": (source,)}))
    return replace(entry, name=f"{entry.name} ({side})")


def _read(images: Sequence[str], use_labels: bool) -> tuple[Labelled | None, list[str]]:
    """Return the labels that the arguments may give, and the names of all their images."""
    source, labelled = Path(images[0]), None
    is_table = len(images) == 1 and source.suffix.lower() in _TABLES and not source.is_dir()
    if is_table or (len(images) == 1 and use_labels and source.is_dir()):
        labelled = read_labelled(source)
        names = [*labelled.labels, *labelled.unlabelled]
    else:
        names = [*dict.fromkeys(name for each in images for name in expand(each))]
    if not names:
        raise UserError(f"{', '.join(images)} holds no image; give image files, a folder of them, or a CSV file")
    return labelled if use_labels and labelled and labelled.labels else None, names


async def _ranker(front: Front, entry: Entry) -> Ranker:
    model = front.loaded(entry.name)
    if model is None or not model.ready:
        raise UserError(model.failure if model else f"{entry.title} could not be loaded; see the reason above")
    for caveat in caveats(model, OutputOptions()):
        log.warning("%s", caveat)
    ranker = await Ranker.of(front, model)
    if len(ranker.labels) == 1 and "min_score" not in model.prepared.recipe.values:
        log.info("%s has one class and no min_score, so scores under 0.5 count as %s", entry.title, NONE_OF_THESE)
        ranker.thresholds[0] = 0.5
    return ranker


def _true_classes(labelled: Labelled, classes: SharedClasses) -> dict[str, frozenset[int]]:
    """Return each image's true class. It is empty for a folder whose subfolders are not named by classes at all."""
    places = {label: classes.called(label) for label in dict.fromkeys(labelled.labels.values())}
    if labelled.source.is_dir() and not any(places.values()):
        log.info("No folder in %s is named by a class, so its images are compared without labels", labelled.source)
        return {}
    if unknown := [label for label, found in places.items() if not found]:
        raise UserError(
            f"{labelled.source}: neither model has the class {unknown[0]!r}; the nearest is "
            f"{nearest(unknown[0], [*classes.labels, NONE_OF_THESE])!r}. To compare without labels, add --unlabelled"
        )
    return {name: places[label] for name, label in require_labels(labelled).labels.items()}


async def _take_turns(runs: Sequence[_Run], paths: Sequence[Path]) -> None:
    """Run every image on both models. They swap places at each turn, since the first pays for reading the disk."""
    size = min(max(len(paths) // _TURNS, _FEWEST_IN_TURN), _MOST_IN_TURN)
    with progress_bar("Comparing", len(paths)) as advance:
        for turn, start in enumerate(range(0, len(paths), size)):
            for run in runs[:: -1 if turn % 2 else 1]:
                started = time.perf_counter()
                async for ranking in run.ranker.rank(paths[start : start + size]):
                    run.rankings.append(ranking)
                    advance(sum(len(each.rankings) for each in runs) // len(runs), len(paths))
                run.seconds += time.perf_counter() - started


def _pair(name: str, rankings: Sequence[Ranking], classes: SharedClasses, actual: frozenset[int]) -> Pair:
    (old, old_score), (new, new_score) = (
        (places[each.served[0][0]], each.served[0][1]) if each.served else (classes.none, each.best[0][1])
        for places, each in zip(classes.places, rankings, strict=True)
    )
    return Pair(name=name, answers=(old, new), scores=(old_score, new_score), actual=actual)


def _described(source: str, run: _Run) -> dict[str, Any]:
    model = run.ranker.model
    return {
        "source": source,
        "version": model.version,
        "min_score": model.prepared.recipe.values.get("min_score"),
        "devices": sorted({each.device for each in run.rankings if each}),
        "images_per_second": len(run.rankings) / run.seconds,
    }


def summary(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a comparison's main findings as terms and sentences, for the terminal and for `--report`."""
    rows = [(side, f"{report[side]['source']}, on {', '.join(report[side]['devices'])}") for side in _SIDES]
    rows += [(f"only in {side}", listing(labels)) for side in _SIDES if (labels := report[f"only_in_{side}"])]
    left_out = "".join(f", and {report[key]} more {key}" for key in ("failed", "skipped") if report[key])
    rows += [
        ("images", f"{report['images']}{left_out}"),
        ("agreement", f"{report['agreement']:.1%}; {len(report['changed'])} answers changed"),
    ]
    if "accuracy" in report:
        before, after = map(with_interval, report["accuracy"], report["accuracy_interval"])
        better, worse = len(report["better"]), len(report["worse"])
        verdict = f"the new model is {'better' if better > worse else 'worse'}, by more than chance"
        if report["p_value"] >= _SIGNIFICANCE:
            verdict = "chance could explain that"
        rows += [
            ("accuracy", f"old {before}, new {after}"),
            ("verdict", f"{better} better and {worse} worse; {verdict} (p = {report['p_value']:.2g})"),
        ]
    rates = ", ".join(f"{side} {report[side]['images_per_second']:,.1f}" for side in _SIDES)
    rows.append(("speed", f"new is {report['speedup']:.2f} times as fast ({rates} images a second, with decoding)"))
    return rows + [("missed", each) for each in report["missed"]]


def _page(
    report: Mapping[str, Any], pairs: Sequence[Pair], rankings: Sequence[Sequence[Ranking]], classes: SharedClasses
) -> Page:
    moves = confusion((Judged(*pair.answers, 0) for pair in pairs), classes.labels)
    matrices, charts = [Matrix(title="How the answers moved", corner="Old answer, and new answer", cells=moves)], []
    for side, called in enumerate(_SIDES if "accuracy" in report else ()):
        cells, by_class = report["confusion"][side], report["by_class"][side]
        matrices.append(Matrix(title=f"Confusion matrix of the {called} model", cells=cells, by_class=by_class))
        firsts = [(classes.places[side][both[side].best[0][0]], both[side].best[0][1]) for both in rankings]
        judged = [
            Judged(place if place in pair.actual else min(pair.actual), place, score)
            for pair, (place, score) in zip(pairs, firsts, strict=True)
        ]
        least = report[called]["min_score"]
        title = f"What min_score does to the {called} model"
        charts.append(Chart(title=title, steps=trade_off(judged), in_use=least if isinstance(least, float) else None))
    verdicts = dict.fromkeys(report.get("better", ()), "better") | dict.fromkeys(report.get("worse", ()), "worse")
    pictures = [
        Picture(
            name=each["name"],
            facts=[
                *(
                    [("Now", verdicts.get(each["name"], "still wrong")), ("Class", each["actual"])]
                    if "actual" in each
                    else []
                ),
                *(
                    (side.title(), answer_text(each[side], score))
                    for side, score in zip(_SIDES, each["scores"], strict=True)
                ),
            ],
        )
        for each in report["changes"]
    ]
    return Page(
        title=f"{report['old']['source']} compared with {report['new']['source']}",
        summary=summary(report),
        matrices=matrices,
        charts=charts,
        pictures_title="Changed answers, worst first",
        pictures=pictures,
    )
