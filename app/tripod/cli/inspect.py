"""`tripod inspect`."""

from typing import Any

from tripod import loop
from tripod.api import reports
from tripod.cli.options import MODEL_FLAGS, JsonFlag, ModelArgument, settings_from, with_settings
from tripod.cli.output import print_json, print_table
from tripod.config import Settings
from tripod.devices.catalogue import only_entry
from tripod.devices.inventory import discover
from tripod.text import printable, shown
from tripod.trials import runs
from tripod_backends.toolkit import size_text


@with_settings("device", "precision", "engine", "memory_limit", *MODEL_FLAGS)
def inspect(model: ModelArgument, as_json: JsonFlag = False, **flags: Any) -> None:
    """Show what Tripod found out about a model, and try it on each backend.

    \b
    Example:
      tripod inspect birds.onnx
    """
    report = loop.run(_examine(settings_from(flags, model=[model])))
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


async def _examine(settings: Settings) -> dict[str, Any]:
    entry = only_entry(settings)
    prepared = await entry.prepare()
    inventory = await discover()
    backends: dict[str, dict[str, Any]] = {}
    for device in runs.chosen_devices(settings, inventory):
        if backends.get(device.backend, {}).get("runs"):
            continue
        try:
            limits = runs.limits_for(device, settings, inventory)
            async with runs.loaded(device, limits, prepared, entry.precision, 1) as (_, trial):
                verdict = {"runs": True, "reason": None, "engine": trial.loaded.engine, "used_bytes": trial.used_bytes}
        except runs.Failed as error:
            verdict = {"runs": False, "reason": str(error)}
        backends[device.backend] = {"backend": device.backend, "device": device.id, **verdict}
    for backend, reason in inventory.absent.items():
        backends[backend] = {"backend": backend, "device": backend, "runs": False, "reason": reason}
    facts = prepared.facts
    return {
        "name": entry.name,
        **reports.details(prepared),
        "format": prepared.source.format,
        "first_labels": list(prepared.labels[:3]),
        "memory": {"weight_bytes": facts.weight_bytes, "bytes_per_image": facts.activation_bytes_per_image},
        "backends": list(backends.values()),
    }
