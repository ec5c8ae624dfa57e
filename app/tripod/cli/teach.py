"""`tripod teach`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.findings import ReportFlag, print_classes, print_first
from tripod.cli.images import FLAGS
from tripod.cli.options import JsonFlag, settings_from, with_settings
from tripod.cli.output import print_confusion, print_json, print_table
from tripod.errors import UserError
from tripod.inference.output_options import classes_from, listed_classes
from tripod.jobs.teach import summary, teach_model
from tripod_backends.toolkit import size_text


@with_settings(*FLAGS)
def teach(
    backbone: Annotated[str, typer.Argument(metavar="BACKBONE", help="A model file, a folder or a hub id.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    examples: Annotated[
        Path | None,
        typer.Argument(metavar="[EXAMPLES]", help="A folder with a folder for each class, or a CSV of name,label."),
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Words in place of examples, for CLIP or SigLIP.")
    ] = None,
    resize: Annotated[
        str | None,
        typer.Option(metavar="HOW", help="crop, or squash or pad to keep the edges. Without it, as the backbone does."),
    ] = None,
    report_path: ReportFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Make an ONNX classifier of your own classes, with its settings, from a few examples or from words.

    \b
    Examples:
      tripod teach facebook/dinov2-small examples/ -o mine.onnx
      tripod teach facebook/dinov2-small corrected.csv -o mine.onnx --resize squash --report mine.html
      tripod teach google/siglip-base-patch16-224 --classes cat,dog,fox -o pets.onnx
    """
    settings = settings_from(flags, model=[backbone])
    if bool(examples) == bool(classes or settings.labels):
        raise UserError("give either examples, as a folder for each class or a CSV file, or --classes a,b,c")
    words = listed_classes(classes_from(classes)) if classes else []
    report = teach_model(settings, examples, words, output, resize=resize, report_path=report_path)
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
    print_table(None, [*rows, *summary(report)])
    print()
    print_confusion(report["confusion"])
    print_classes(report["by_class"], ("images", "scenes"))
    print_first(("may be mislabelled", "class", "looks like"), [[*each.values()] for each in report["suspects"]])
