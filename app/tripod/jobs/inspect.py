"""Imports a model, and tries it on one device of each backend."""

from typing import Any

from tripod import loop
from tripod.api import reports
from tripod.config import Settings
from tripod.supervisor.catalogue import only_entry
from tripod.supervisor.inventory import discover
from tripod.trials import runs


def inspect_model(settings: Settings) -> dict[str, Any]:
    """Return the report that `tripod inspect --json` prints."""
    return loop.run(_examine(settings))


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
    metadata = prepared.metadata
    return {
        "name": entry.name,
        **reports.details(prepared),
        "format": prepared.source.format,
        "first_labels": list(prepared.labels[:3]),
        "memory": {"weight_bytes": metadata.weight_bytes, "bytes_per_image": metadata.activation_bytes_per_image},
        "backends": list(backends.values()),
    }
