"""`tripod inspect`."""

from typing import Any

from tripod.cli.options import MODEL_FLAGS, JsonFlag, ModelArgument, settings_from, with_settings
from tripod.cli.output import print_json, print_table
from tripod.jobs.inspect import inspect_model
from tripod.text import printable, shown
from tripod_backends.toolkit import size_text


@with_settings("device", "precision", "engine", "memory_limit", *MODEL_FLAGS)
def inspect(model: ModelArgument, as_json: JsonFlag = False, **flags: Any) -> None:
    """Show what Tripod found out about a model, and try it on each backend.

    \b
    Example:
      tripod inspect birds.onnx
    """
    report = inspect_model(settings_from(flags, model=[model]))
    if as_json:
        print_json(report)
        return
    image, memory = report["input"], report["memory"]
    overview = {
        "model": f"{report['name']} ({report['format']})",
        "input": f"{image['name']} {image['dtype']} {image['shape']}",
        "classes": f"{report['classes']}: {' | '.join(report['first_labels'])}",
        "embedding": "{size} values of {tensor}".format_map(report["embedding"]) if report["embedding"] else "none",
        "memory": f"{size_text(memory['weight_bytes'])} + {size_text(memory['bytes_per_image'])} for each image",
    }
    print_table(None, [*overview.items(), *(("repair", repair) for repair in report["repairs"])])
    print()
    print_table(
        ("setting", "value", "origin"), [(k, shown(v["value"]), v["origin"]) for k, v in report["recipe"].items()]
    )
    print()
    rows = [
        (each["device"], "yes", f"{each['engine']}, {size_text(each['used_bytes'])} at batch 1")
        if each["runs"]
        else (each["device"], "no", each["reason"])
        for each in report["backends"]
    ]
    print_table(("device", "runs", ""), rows)
    for note in report["notes"]:
        print(f"\nNote: {printable(note)}")
