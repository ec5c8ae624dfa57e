"""`tripod bench`."""

import logging
from typing import Annotated, Any

import typer

from tripod import loop
from tripod.cli.options import MODEL_FLAGS, JsonFlag, OptionalModel, settings_from, with_settings
from tripod.cli.output import print_json, print_table
from tripod.config import Settings
from tripod.devices.catalogue import only_entry
from tripod.devices.inventory import discover
from tripod.devices.plan import usual_batch
from tripod.errors import UserError
from tripod.trials import runs
from tripod_backends.toolkit import size_text

log = logging.getLogger(__name__)

# A lower precision changes the answers a little, so it has to win clearly.
_WORTH_IT = 1.15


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
        _print_layers(loop.run(_layers(settings)), as_json)
        return
    cases = loop.run(
        _cases(settings, [settings.precision] if flags["precision"] else ["fp32", "fp16", "bf16"], seconds)
    )
    working = [case for case in cases if "reason" not in case]
    if not working:
        raise UserError(". ".join(f"{case['device']}: {case['reason']}" for case in cases))
    best = max(working, key=lambda case: case["images_per_second"] * (_WORTH_IT if case["precision"] == "fp32" else 1))
    # A quantised model's precision is in its file, and is no value of the flag.
    advice = f"--device {best['device']}" + f" --precision {best['precision']}" * (best["precision"] != "int8")
    advice += f" --engine {settings.engine}" * (settings.engine == best["engine"])
    if as_json:
        print_json({"cases": cases, "recommended": advice})
        return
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
    print(f"\nRecommended: {advice}")


async def _cases(settings: Settings, precisions: list[str], seconds: float) -> list[dict[str, Any]]:
    entry, inventory = only_entry(settings), await discover()
    prepared = await entry.prepare()
    cases = []
    for device in runs.chosen_devices(settings, inventory):
        for precision in precisions:
            case: dict[str, Any] = {"device": device.id, "precision": precision}
            limits, most = runs.limits_for(device, settings, inventory), entry.max_batch or usual_batch(device)
            try:
                async with runs.loaded(device, limits, prepared, precision, most, autotune=True) as (child, trial):
                    batch = trial.loaded.max_batch
                    one, many = [await child.seconds_per_image(n, seconds) for n in (1, batch)]
                case |= {"precision": trial.loaded.precision, "engine": trial.loaded.engine, "ms_for_one": one * 1000}
                case |= {"batch": batch, "images_per_second": 1 / many, "used_bytes": trial.used_bytes}
            except runs.Failed as error:
                case["reason"] = str(error)
            cases.append(case)
            if "reason" in case and precision == "fp32":
                break
    return cases


async def _layers(settings: Settings) -> dict[str, list[dict[str, Any]]]:
    return {device.id: found async for device, found in runs.on_opencl(settings, "layers")}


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
