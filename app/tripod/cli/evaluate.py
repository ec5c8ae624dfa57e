"""`tripod eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.options import DEVICE_FLAGS, MODEL_FLAGS, JsonFlag, ModelArgument, settings_from, with_settings
from tripod.cli.output import print_confusion, print_json, print_table
from tripod.jobs.evaluate import find_best_recipe, measure_accuracy
from tripod.text import shown


@with_settings(*DEVICE_FLAGS, *MODEL_FLAGS)
def evaluate(
    model: ModelArgument,
    images: Annotated[Path, typer.Argument(help="A folder with a folder for each class, or a CSV of file,label.")],
    find_recipe: Annotated[
        bool, typer.Option("--find-recipe", help="Try the usual preprocessing conventions, and save the best.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to save it, if not in the model's settings file.")
    ] = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Measure top-1 and top-5 accuracy on labelled images and each device, show the mistakes, and suggest a min_score.

    \b
    Examples:
      tripod eval birds.onnx validation/ --device cpu,opencl
      tripod eval birds.onnx labelled.csv --find-recipe
    """
    settings = settings_from(flags, model=[model])
    if find_recipe:
        report = find_best_recipe(settings, images, output)
        headings = ["top_1", "likelihood", *report["recipes"][0]["settings"]]
        rows = [
            [f"{r['top_1']:.1%}", f"{r['likelihood']:.3f}", *map(shown, r["settings"].values())]
            for r in report["recipes"]
        ]
    else:
        report = measure_accuracy(settings, images)
        headings = ["device", "images", "failed", "top-1", "top-5", "same top-1 as the first"]
        rows = [
            [r["device"], r["images"], r["failed"], *(f"{r[key]:.1%}" for key in ("top_1", "top_5", "agreement"))]
            for r in report["devices"]
        ]
    if as_json:
        print_json(report)
    else:
        print_table(headings, rows)
        if not find_recipe:
            print()
            print_confusion(report["confusion"])
            print(f"\n{_advice(report['threshold'])}")
    raise typer.Exit(int(any(each["failed"] for each in report.get("devices", ()))))


def _advice(found: dict[str, float] | None) -> str:
    if found is None:
        return "No min_score would help: its wrong answers score as high as its right ones."
    return (
        f"With min_score = {found['min_score']:g}, it would answer for {found['answered']:.1%} of these images, and "
        f"{found['right']:.1%} of those answers would be right. Try that on images of none of its classes too."
    )
