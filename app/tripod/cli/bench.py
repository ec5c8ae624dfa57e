"""`tripod bench`."""

import logging
from typing import Annotated, Any

import typer

from tripod.cli.options import MODEL_FLAGS, JsonFlag, settings_from, with_settings
from tripod.cli.output import print_json, print_table
from tripod.cli.remote import CaFileFlag, VersionFlag, server_from
from tripod.errors import UserError
from tripod.jobs.bench import PRECISIONS, time_layers, time_model
from tripod.text import printable
from tripod_backends.toolkit import size_text

log = logging.getLogger(__name__)


@with_settings(
    "device", "precision", "engine", "memory_limit", "max_batch", *MODEL_FLAGS, "max_body", "api_key", "api_key_file"
)
def bench(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL | IMAGE...]",
            help="A model file, a folder or a hub id; microsoft/resnet-50 if none. With --server, the images to send.",
        ),
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Time each layer on OpenCL.")] = False,
    seconds: Annotated[
        float | None,
        typer.Option(min=0, help="How long to time each case [default: 1.5], or each request rate [default: 5]."),
    ] = None,
    as_json: JsonFlag = False,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Find a running Tripod's capacity.")] = None,
    p99: Annotated[
        float | None,
        typer.Option("--p99", metavar="MS", help="With --server, the limit on the p99 latency. [default: 1000]"),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="With --server, the model to ask for.")] = None,
    version: VersionFlag = None,
    ca_file: CaFileFlag = None,
    **flags: Any,
) -> None:
    """Time a model on each device and precision, without decoding or HTTP, and recommend one.

    With --server, send images to a running server at rising rates, and find the highest rate that it sustains.

    \b
    Examples:
      tripod bench birds.onnx
      tripod bench birds.onnx --layers --device opencl
      tripod bench --server http://gpu-host:8000 photos/ --p99 200
    """
    if remote := server_from(server, model, version, ca_file, flags):
        from tripod.jobs.load_test import load_test  # It imports httpx, which the other commands need not wait for.

        if layers:
            raise UserError("--layers times a model in this process; leave out --server, or --layers")
        limit_ms, seconds = 1000 if p99 is None else p99, 5 if seconds is None else seconds
        found = load_test(settings_from(flags), remote, arguments or (), p99_ms=limit_ms, step_seconds=seconds)
        (print_json if as_json else _print_capacity)(found)
        raise typer.Exit(0 if found["capacity"] else 1)
    if p99 is not None or model:
        raise UserError(f"--{'model' if model else 'p99'} needs a running server; add --server URL")
    if arguments and len(arguments) > 1:
        raise UserError("bench times one model; name only one, or add --server URL to send images to a server")
    settings, seconds = settings_from(flags, model=arguments), 1.5 if seconds is None else seconds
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


def _print_capacity(report: dict[str, Any]) -> None:
    rows = [
        (
            f"{step['rate']:g}",
            *("-" if step[key] is None else f"{step[key]:.1f}" for key in ("p50_ms", "p99_ms")),
            step["errors"],
            ", ".join(step["error_causes"]) or step["verdict"],
        )
        for step in report["steps"]
    ]
    print_table(("requests/s", "p50 ms", "p99 ms", "errors", "outcome"), rows)
    capacity, within = report["capacity"], f"with no errors and a p99 within {report['p99_limit_ms']:g} ms"
    if not capacity:
        print(f"\nNo rate was sustained {within}. Raise --p99, or check that nothing else is using the server.")
        return
    print(f"\nCapacity: {'at least ' * report['client_was_the_limit']}{capacity:g} requests a second, {within}.")
    model = f"{report['model']} version {' and '.join(report['versions'])} on {', '.join(report['devices'])}"
    megabits = 8 * capacity * report["mean_image_bytes"] / 1e6
    print(printable(f"That is for {model}, and uploads {megabits:.1f} Mbit/s."))
