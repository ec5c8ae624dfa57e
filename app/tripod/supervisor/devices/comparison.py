"""Compares a model's devices with each other, in their answers and, under `auto`, in their speed. Pure decisions."""

from collections.abc import Mapping
from dataclasses import replace

from tripod.supervisor.devices.events import Compared
from tripod.supervisor.devices.state import Assignment, Reference
from tripod.worker.messages import Loaded

# Warm-up timings are short and noisy, so a GPU has to lose clearly.
_SLOWER = 1.25


def disagreement(name: str, device_id: str, loaded: Loaded, reference: Reference | None) -> str | None:
    if reference is None:
        return None
    difference = reference.loaded.difference(loaded.sample)
    if difference <= max(loaded.tolerance, reference.loaded.tolerance):
        return None
    return (
        f"{name} gives scores on {device_id} that differ from those on {reference.device_id} by {difference:.2g} of "
        "their size; export it again in eval mode, update the driver, or leave this device out"
    )


def compare(assignments: Mapping[str, Assignment], *, auto: bool) -> dict[str, Compared]:
    """Returns a verdict on each of one model's devices, by device id. The cpu is the reference if it has the model."""
    working = {name: each.loaded for name, each in assignments.items() if each.phase == "ready" and each.loaded}
    if not working:
        return {}
    best = min(working, key=lambda device_id: device_id != "cpu")
    reference = Reference(best, working[best])
    racing = auto and best == "cpu" and assignments[best].fallback
    verdicts = {}
    for device_id, each in assignments.items():
        verdict = Compared(key=each.deployment.key, reference=reference, fallback=each.fallback)
        if loaded := working.get(device_id):
            seconds, cpu_seconds = loaded.seconds_per_image, reference.loaded.seconds_per_image
            if problem := disagreement(each.name, device_id, loaded, reference):
                verdict = replace(verdict, left_out=("failed", problem))
            elif racing and not each.fallback and seconds > _SLOWER * cpu_seconds:
                reason = (
                    f"{each.name} takes {seconds * 1000:.3g} ms an image here and {cpu_seconds * 1000:.3g} ms on the "
                    "cpu; name the device to use it all the same"
                )
                verdict = replace(verdict, left_out=("unused", reason))
        verdicts[device_id] = verdict
    if all(each.left_out and each.left_out[0] == "unused" for each in verdicts.values() if not each.fallback):
        verdicts[best] = replace(verdicts[best], fallback=False)
    return verdicts
