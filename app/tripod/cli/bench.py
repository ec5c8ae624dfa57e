"""`tripod bench`."""

import logging
from typing import Annotated, Any

import typer

from tripod.cli.options import MODEL_FLAGS, JsonFlag, OptionalModel, settings_from, with_settings
from tripod.cli.output import print_json, print_table
from tripod.jobs.bench import PRECISIONS, time_layers, time_model
from tripod_backends.toolkit import size_text

log = logging.getLogger(__name__)


@with_settings("device", "precision", "engine", "memory_limit", "max_batch", *MODEL_FLAGS)
def bench(
    model: OptionalModel = None,
    layers: Annotated[bool, typer.Option("--layers", help="Time each layer on OpenCL.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each case.")] = 1.5,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Time a model on each device and precision, without decoding or HTTP, and recommend one.

    \b
    Examples:
      tripod bench birds.onnx
      tripod bench birds.onnx --layers --device opencl
    """
    settings = settings_from(flags, model=[model] if model else None)
    if layers:
        _print_layers(time_layers(settings), as_json)
        return
    report = time_model(settings, [settings.precision] if flags["precision"] else PRECISIONS, seconds)
    if as_json:
        print_json(report)
        return
    cases = report["cases"]
    working = [case for case in cases if "reason" not in case]
    rows = [
        (
            c["device"],
            c["precision"],
            c["engine"],
            f"{c['ms_for_one']:.3g}",
            c["batch"],
            f"{c['images_per_second']:.1f}",
            size_text(c["used_bytes"]),
        )
        for c in working
    ]
    print_table(("device", "precision", "engine", "ms for one", "batch", "images/s", "memory"), rows)
    for case in cases:
        if "reason" in case:
            log.info("Not %s at %s: %s", case["device"], case["precision"], case["reason"])
    print(f"\nRecommended: {report['recommended']}")


def _print_layers(found: dict[str, list[dict[str, Any]]], as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    for device_id, layers in found.items():
        total = {key: sum(each[key] for each in layers) for key in ("seconds", "flops")}
        rows = [
            (
                each["layer"],
                each["kernel"],
                each["variant"],
                f"{each['seconds'] * 1000:.3f}",
                f"{each['flops'] / max(each['seconds'], 1e-9) / 1e9:.1f}",
            )
            for each in [*layers, {"layer": f"all, on {device_id}", "kernel": "", "variant": "", **total}]
        ]
        print_table(("layer", "kernel", "variant", "ms an image", "GFLOP/s"), rows)
