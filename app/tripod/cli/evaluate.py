"""`tripod eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.findings import ReportFlag, print_classes
from tripod.cli.options import DEVICE_FLAGS, MODEL_FLAGS, JsonFlag, ModelArgument, settings_from, with_settings
from tripod.cli.output import print_confusion, print_json, print_table
from tripod.errors import UserError
from tripod.evaluation.report import with_interval
from tripod.jobs.evaluate import advice, find_best_recipe, measure_accuracy, min_score_text
from tripod.text import printable, shown


@with_settings(*DEVICE_FLAGS, *MODEL_FLAGS)
def evaluate(
    model: ModelArgument,
    images: Annotated[Path, typer.Argument(help="A folder with a folder for each class, or a CSV of name,label.")],
    find_recipe: Annotated[
        bool, typer.Option("--find-recipe", help="Try the usual preprocessing conventions, and save the best.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to save it, if not in the model's settings file.")
    ] = None,
    report_path: ReportFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Measure accuracy on labelled images as the model is served, show the mistakes, and suggest a min_score.

    \b
    Examples:
      tripod eval birds.onnx validation/ --device cpu,opencl --report birds.html
      tripod eval models/birds@2 corrected.csv
      tripod eval birds.onnx labelled.csv --find-recipe
    """
    settings = settings_from(flags, model=[model])
    if find_recipe and report_path:
        raise UserError("--report shows one recipe's results; run --find-recipe first, and then eval with --report")
    if find_recipe:
        report = find_best_recipe(settings, images, output)
        headings = ["top_1", "likelihood", *report["recipes"][0]["settings"]]
        rows = [
            [f"{r['top_1']:.1%}", f"{r['likelihood']:.3f}", *map(shown, r["settings"].values())]
            for r in report["recipes"]
        ]
    else:
        report = measure_accuracy(settings, images, report_path)
        headings = ["device", "images", "failed", "top-1 (95% interval)", "top-5", "same top-1 as the first"]
        rows = [
            [
                r["device"],
                r["images"],
                r["failed"],
                with_interval(r["top_1"], r["top_1_interval"]),
                *(f"{r[key]:.1%}" for key in ("top_5", "agreement")),
            ]
            for r in report["devices"]
        ]
    if as_json:
        print_json(report)
    else:
        print_table(headings, rows)
        if not find_recipe:
            _print_details(report)
    raise typer.Exit(int(any(each["failed"] for each in report.get("devices", ()))))


def _print_details(report: dict[str, Any]) -> None:
    if report["min_score"] is not None:
        print(printable(f"Judged as it is served, with {min_score_text(report['min_score'])}."))
    print()
    print_confusion(report["confusion"])
    print_classes(report["by_class"])
    print("", *map(printable, advice(report)), sep="\n")
