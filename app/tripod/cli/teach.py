"""`tripod teach`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.images import FLAGS
from tripod.cli.options import JsonFlag, settings_from, with_settings
from tripod.cli.output import print_confusion, print_json, print_table
from tripod.errors import UserError
from tripod.inference.output_options import classes_from, listed_classes
from tripod.jobs.teach import teach_model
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
    words = listed_classes(classes_from(classes)) if classes else []
    report = teach_model(settings, folder, words, output)
    if as_json:
        print_json(report)
    else:
        _print(report, output)
    raise typer.Exit(min(report.get("failed", 0), 1))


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
