"""`tripod teach`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tripod import loop
from tripod.cli.images import FLAGS
from tripod.cli.options import JsonFlag, settings_from, with_settings
from tripod.cli.output import check_writable, print_confusion, print_json, print_table, replacing
from tripod.config import Settings
from tripod.devices.catalogue import only_entry
from tripod.devices.supervisor import Supervisor
from tripod.errors import UserError
from tripod.inference.question import classes_from, listed_classes
from tripod.inference.service import Service
from tripod.models.prepare import WITH_TOKENS
from tripod.processes.parent import ChildLost, call_once
from tripod.teaching import lessons
from tripod_backends.toolkit import size_text

_MOST_SUSPECTS = 20


@with_settings(*FLAGS)
def teach(
    backbone: Annotated[str, typer.Argument(metavar="BACKBONE", help="A model file, a folder or a hub id.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    folder: Annotated[
        Path | None, typer.Argument(metavar="[FOLDER]", help="Holds a folder of examples for each class.")
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Words in place of examples, for CLIP or SigLIP.")
    ] = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Make an ONNX classifier of your own classes, with its settings, from a few examples or from words.

    \b
    Examples:
      tripod teach facebook/dinov2-small examples/ -o mine.onnx
      tripod teach google/siglip-base-patch16-224 --classes cat,dog,fox -o pets.onnx
    """
    settings = settings_from(flags, model=[backbone])
    if bool(folder) == bool(classes or settings.labels):
        raise UserError("give either a folder with a folder of examples for each class, or --classes a,b,c")
    check_writable(output, ".onnx")
    words = listed_classes(classes_from(classes)) if classes else []
    report = loop.run(_teach(settings, folder, words, output))
    if as_json:
        print_json(report)
    else:
        _print(report, output)
    raise typer.Exit(min(report.get("failed", 0), 1))


async def _teach(settings: Settings, folder: Path | None, words: list[str], output: Path) -> dict[str, Any]:
    from tripod.models.generated import check_replaceable, write_record_and_settings

    examples, entry = folder and lessons.examples_in(folder), only_entry(settings)
    entry = replace(entry, overrides=(*entry.overrides, {WITH_TOKENS: bool(examples)}))
    backbone, beside = await entry.prepare(), output.with_suffix(".toml")
    if backbone.facts.no_onnx:
        raise UserError(f"{entry.name} has no ONNX form ({backbone.facts.no_onnx}); choose another backbone")
    own = [path.resolve() for path in (backbone.source.path, backbone.source.settings_path) if path]
    if output.resolve() in own or beside.resolve() in own:
        raise UserError(f"-o {output.name} would overwrite the backbone or its settings; choose another name")
    check_replaceable(output, "teach")
    if examples:
        async with Service(settings, [entry]) as front:
            lesson = await lessons.from_examples(front, examples)
    else:
        supervisor = Supervisor(settings, [entry])  # No device is opened until it is started.
        try:
            lesson = await lessons.from_words(supervisor, backbone, words or backbone.labels)
        finally:
            await supervisor.stop()
    with replacing(output) as path, replacing(beside) as settings_path:
        try:
            tensor = await call_once("tripod.teaching.graph:Writer", "write", lesson.backbone, lesson.head, path)
        except ChildLost as error:
            raise UserError(f"writing the model failed ({error}); free some memory and try again") from error
        values = {**backbone.recipe.preprocessing(), "embedding": tensor, **lesson.settings}
        write_record_and_settings(output, "teach", values, new_model=path, new_settings=settings_path)
    return {"model": str(output), "settings": str(beside), **lesson.report}


def _print(report: dict[str, Any], output: Path) -> None:
    classes = ", ".join(f"{name} ({count})" if count else name for name, count in report["classes"].items())
    rows = [("wrote", f"{output} ({size_text(output.stat().st_size)}) and {report['settings']}"), ("classes", classes)]
    if "accuracy" not in report:
        advice = (
            f'words alone give no basis for one; add a class such as "something else", or run: tripod eval {output} DIR'
        )
        print_table(None, [*rows, ("min_score", report.get("min_score", advice))])
        return
    kept = report["accuracy_with_min_score"]
    rows += [
        ("embedded on", ", ".join(report["devices"])),
        ("accuracy", f"{report['accuracy']:.1%}, cross-validated by leaving out each example in turn"),
        ("min_score", f'{report["min_score"]:g}, under which the answer is "none of these"; with it, {kept:.1%}'),
    ]
    print_table(None, rows)
    print()
    print_confusion(report["confusion"])
    if suspects := report["suspects"]:
        print()
        print_table(("may be mislabelled", "class", "looks like"), [[*s.values()] for s in suspects[:_MOST_SUSPECTS]])
    if len(suspects) > _MOST_SUSPECTS:
        print(f"and {len(suspects) - _MOST_SUSPECTS} more, which --json gives")
