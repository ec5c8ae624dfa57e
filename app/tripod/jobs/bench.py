"""Times a model on each device and precision, or layer by layer on OpenCL."""

from collections.abc import Sequence
from typing import Any

from tripod import loop
from tripod.config import Settings
from tripod.errors import UserError
from tripod.supervisor.catalogue import only_entry
from tripod.supervisor.inventory import discover
from tripod.supervisor.plan import usual_batch
from tripod.trials import runs

PRECISIONS = ("fp32", "fp16", "bf16")
# A lower precision changes the answers a little, so it has to win clearly.
_WORTH_IT = 1.15


def time_model(settings: Settings, precisions: Sequence[str], seconds: float) -> dict[str, Any]:
    """Time each device at each precision, and return the `cases` with the `recommended` flags.

    A case that cannot run has a `reason` in place of its times. Raises `UserError` if none can run.
    """
    cases = loop.run(_cases(settings, precisions, seconds))
    working = [case for case in cases if "reason" not in case]
    if not working:
        raise UserError(". ".join(f"{case['device']}: {case['reason']}" for case in cases))
    best = max(working, key=lambda case: case["images_per_second"] * (_WORTH_IT if case["precision"] == "fp32" else 1))
    # A quantised model's precision is in its file, and is no value of the flag.
    advice = f"--device {best['device']}" + f" --precision {best['precision']}" * (best["precision"] != "int8")
    advice += f" --engine {settings.engine}" * (settings.engine == best["engine"])
    return {"cases": cases, "recommended": advice}


def time_layers(settings: Settings) -> dict[str, list[dict[str, Any]]]:
    """Return the time of each of the model's layers, for each OpenCL device by its id."""
    return loop.run(_layers(settings))


async def _cases(settings: Settings, precisions: Sequence[str], seconds: float) -> list[dict[str, Any]]:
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
    timed = runs.on_opencl(settings, lambda worker, model: worker.layers(model))
    return {device.id: found async for device, found in timed}
