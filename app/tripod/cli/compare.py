"""`tripod compare`."""

import sys
from typing import Annotated, Any

import typer

from tripod.cli.findings import ReportFlag, print_first
from tripod.cli.images import FLAGS
from tripod.cli.options import JsonFlag, settings_from, with_settings
from tripod.cli.output import print_json, print_table
from tripod.jobs.compare import compare_models, summary
from tripod.jobs.report import answer_text

_SOURCE = "A model file, a folder, a hub id, or FOLDER@VERSION."


@with_settings(*FLAGS)
def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help=_SOURCE)],
    new: Annotated[str, typer.Argument(metavar="NEW", help=_SOURCE)],
    images: Annotated[
        list[str],
        typer.Argument(
            metavar="IMAGES...", help="A folder for each class or a CSV of name,label; or any files, folders and globs."
        ),
    ],
    min_agreement: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with status 1 if under this share of answers is the same.")
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with status 1 if accuracy falls by more; 0.01 is one point.")
    ] = None,
    unlabelled: Annotated[bool, typer.Option("--unlabelled", help="Take no labels from folders or the CSV.")] = False,
    report_path: ReportFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Run two models or versions on the same images, and say what changed, what got better or worse, and their speeds.

    \b
    Examples:
      tripod compare models/birds@1 models/birds@2 validation/ --max-drop 0.01 --report changes.html
      tripod compare birds.onnx birds-int8.onnx photos/ --min-agreement 0.98
    """
    report = compare_models(
        settings_from(flags),
        old,
        new,
        images,
        use_labels=not unlabelled,
        min_agreement=min_agreement,
        max_drop=max_drop,
        report_path=report_path,
    )
    if as_json:
        print_json(report)
    else:
        print_table(None, summary(report))
        _print_changes(report)
    for each in report["missed"]:
        print(f"error: {each}", file=sys.stderr)
    raise typer.Exit(int(bool(report["missed"] or report["failed"])))


def _print_changes(report: dict[str, Any]) -> None:
    truth = ["actual"] if "accuracy" in report else []
    rows = [
        [each["name"], *(each[key] for key in truth), *map(answer_text, (each["old"], each["new"]), each["scores"])]
        for each in report["changes"]
    ]
    print_first(["changed, worst first", *["class"] * len(truth), "old", "new"], rows)
