"""`tripod tune`."""

from dataclasses import replace
from typing import Any

from tripod import loop
from tripod.cli.options import MODEL_FLAGS, OptionalModel, settings_from, with_settings
from tripod.config import Settings
from tripod.serving.catalogue import only_entry
from tripod.serving.inventory import discover
from tripod.tools import trials


@with_settings("device", "memory_limit", "max_batch", *MODEL_FLAGS)
def tune(model: OptionalModel = None, **flags: Any) -> None:
    """Time the OpenCL kernel variants for a model on this device, and keep the winners for later starts.

    \b
    Example:
      tripod tune birds.onnx --device opencl:0 --max-batch 8
    """
    loop.run(_tune(settings_from(flags, model=[model] if model else None)))


async def _tune(settings: Settings) -> None:
    entry, inventory = only_entry(settings), await discover()
    devices = trials.opencl_devices(settings, inventory)
    model = replace((await entry.prepare()).model, max_batch=entry.max_batch or 1)
    for device in devices:
        async with trials.laboratory(device, trials.limits_for(device, settings, inventory)) as child:
            found = await child.call("tune", model, lane=trials.KEY)
        print(
            f"{device.id}: {len(found['changed'])} of {found['layers']} layer shapes changed; "
            f"{found['before_seconds'] * 1000:.3g} ms an image before, {found['after_seconds'] * 1000:.3g} ms after. "
            f"Kept in {found['path']}"
        )
        for variant in found["wrong"]:
            print(f"{device.id}: {variant} gave wrong results and was left out; update the driver")
