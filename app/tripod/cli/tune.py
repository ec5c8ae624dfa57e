"""`tripod tune`."""

from typing import Any

from tripod import loop
from tripod.cli.options import MODEL_FLAGS, OptionalModel, settings_from, with_settings
from tripod.config import Settings
from tripod.trials import runs


@with_settings("device", "memory_limit", "max_batch", *MODEL_FLAGS)
def tune(model: OptionalModel = None, **flags: Any) -> None:
    """Time the OpenCL kernel variants for a model on this device, and keep the winners for later starts.

    \b
    Example:
      tripod tune birds.onnx --device opencl:0 --max-batch 8
    """
    loop.run(_tune(settings_from(flags, model=[model] if model else None)))


async def _tune(settings: Settings) -> None:
    async for device, found in runs.on_opencl(settings, lambda worker, model: worker.tune(model)):
        print(
            f"{device.id}: {len(found['changed'])} of {found['layers']} layer shapes changed; "
            f"{found['before_seconds'] * 1000:.3g} ms an image before, {found['after_seconds'] * 1000:.3g} ms after. "
            f"Kept in {found['path']}"
        )
        for variant in found["wrong"]:
            print(f"{device.id}: {variant} gave wrong results and was left out; update the driver")
