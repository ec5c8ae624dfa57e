"""Makes an ONNX classifier and its settings file from a backbone, and either examples or words."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tripod import loop
from tripod.config import Settings
from tripod.errors import UserError
from tripod.evaluation.confusion import NONE_OF_THESE
from tripod.evaluation.min_score import trade_off
from tripod.evaluation.report import Chart, Matrix, Page, with_interval
from tripod.jobs.output_files import check_writable, replacing
from tripod.jobs.report import check_report, pictures_of, write_report
from tripod.models.prepare import WITH_TOKENS
from tripod.models.settings import ModelSettings
from tripod.processes.channel import ChildLost
from tripod.processes.parent import Target, run_once
from tripod.supervisor.catalogue import only_entry
from tripod.supervisor.routes import listing
from tripod.supervisor.supervisor import Supervisor
from tripod.teaching import lessons
from tripod.teaching.vector_cache import embed_examples

if TYPE_CHECKING:
    from tripod.teaching.graph import Writer

_WRITER: "Target[Writer]" = Target("tripod.teaching.graph:Writer")


def teach_model(
    settings: Settings,
    examples: Path | None,
    classes: list[str],
    output: Path,
    *,
    resize: str | None = None,
    report_path: Path | None = None,
) -> dict[str, Any]:
    """Write the classifier to `output`, and return the report that `tripod teach --json` prints.

    It learns from `examples`, a folder or a CSV file. Without them it learns from `classes`, or else from the
    backbone's labels. `resize` replaces the backbone's own way of fitting an image to its input.
    """
    check_writable(output, ".onnx")
    if report_path and not examples:
        raise UserError(f"words give --report nothing to show; teach first, and then run: tripod eval {output} DIR")
    check_report(report_path)
    overrides = ModelSettings.parse({"resize": resize}, "options", Path()).given()
    return loop.run(_teach(settings, examples, classes, output, overrides, report_path))


async def _teach(
    settings: Settings,
    source: Path | None,
    words: list[str],
    output: Path,
    overrides: Mapping[str, Any],
    report_path: Path | None,
) -> dict[str, Any]:
    from tripod.models.generated import check_replaceable, write_record_and_settings

    examples, entry = lessons.examples_in(source) if source else None, only_entry(settings)
    entry = replace(entry, overrides=(*entry.overrides, {**overrides, WITH_TOKENS: bool(examples)}))
    backbone, beside = await entry.prepare(), output.with_suffix(".toml")
    if backbone.metadata.no_onnx:
        raise UserError(f"{entry.name} has no ONNX form ({backbone.metadata.no_onnx}); choose another backbone")
    own = [path.resolve() for path in (backbone.source.path, backbone.source.settings_path) if path]
    if output.resolve() in own or beside.resolve() in own:
        raise UserError(f"-o {output.name} would overwrite the backbone or its settings; choose another name")
    check_replaceable(output, "teach")
    if examples:
        embedded = await embed_examples(settings, entry, backbone, [*examples.labels])
        lesson = lessons.from_examples(backbone, examples, embedded)
    else:
        supervisor = Supervisor(settings, [entry])  # No device is opened until it is started.
        try:
            lesson = await lessons.from_words(supervisor, backbone, words or backbone.labels)
        finally:
            await supervisor.stop()
    with replacing(output) as path, replacing(beside) as settings_path:
        try:
            tensor = await run_once(_WRITER, lambda writer: writer.write(lesson.backbone, lesson.head, path))
        except ChildLost as error:
            raise UserError(f"writing the model failed ({error}); free some memory and try again") from error
        values = {**backbone.recipe.preprocessing(), "embedding": tensor, **lesson.settings}
        write_record_and_settings(output, "teach", values, new_model=path, new_settings=settings_path)
    report = {"model": str(output), "settings": str(beside), **lesson.report}
    if report_path:
        page = Page(
            title=f"{output}, taught from {source}",
            summary=summary(report),
            matrices=[Matrix(title="Confusion matrix", cells=report["confusion"], by_class=report["by_class"])],
            charts=[Chart(title="What min_score does", steps=trade_off(lesson.held_out), in_use=report["min_score"])],
            pictures_title="Mistakes when their scene was left out, worst first",
            pictures=pictures_of(report["mistakes"]),
        )
        await write_report(settings, report_path, page)
    return report


def summary(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the main findings of teaching from examples as terms and sentences, for the terminal and `--report`."""
    left_out = "".join(f", and {report[key]} more {key}" for key in ("failed", "skipped") if report[key])
    vectors = f"{report['embedded']} embedded and {report['cached']} from the cache, on {', '.join(report['devices'])}"
    low, high = report["accuracy_interval"]
    accuracy = f"by leaving out each scene in turn (95% interval: {low:.1%} to {high:.1%})"
    if len(report["unproven"]) == len(report["classes"].keys() - {NONE_OF_THESE}):
        accuracy = "only on near-identical images, which says nothing about new ones"
    kept = with_interval(report["accuracy_with_min_score"], report["accuracy_with_min_score_interval"])
    rows = [
        ("examples", f"{vectors}{left_out}"),
        ("accuracy", f"{report['accuracy']:.1%}, cross-validated {accuracy}"),
        ("min_score", f'{report["min_score"]:g}, under which the answer is "{NONE_OF_THESE}"; with it, {kept}'),
    ]
    if report["unproven"]:
        remedy = "each has just one scene, so nothing shows how it does on others; add images that differ more"
        rows.append(("unproven", f"{listing(report['unproven'])}: {remedy}"))
    return rows
