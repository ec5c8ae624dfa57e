"""Finds the device that a selector such as `cuda`, `opencl:1` or `opencl:radeon` names."""

from collections.abc import Sequence

from tripod_backends.errors import Unavailable
from tripod_backends.seam import Device


def backend_of(selector: str) -> str:
    return selector.partition(":")[0].strip().lower()


def matching(selector: str, devices: Sequence[Device]) -> list[Device]:
    """Returns the devices that the selector could mean, best first."""
    candidates = [device for device in devices if device.backend == backend_of(selector)]
    wanted = selector.partition(":")[2].strip().lower()
    if not wanted:
        return sorted(candidates, key=lambda device: device.problem is not None)
    if wanted.isdecimal():
        return [device for device in candidates if device.id == f"{device.backend}:{int(wanted)}"]
    if wanted.startswith(("gpu-", "mig-")):
        return [device for device in candidates if (device.uuid or "").lower().startswith(wanted)]
    return [device for device in candidates if wanted in device.name.lower()]


def select_device(selector: str, devices: Sequence[Device]) -> Device:
    """Returns the one usable device that the selector names, or raises `Unavailable` with the reason."""
    found = matching(selector, devices)
    if not found:
        raise Unavailable(f"no device matches {selector}")
    if len(found) > 1 and selector.partition(":")[2].strip():
        raise Unavailable(f"{selector} matches {' and '.join(device.id for device in found)}; name one by its id")
    if found[0].problem:
        raise Unavailable(found[0].problem)
    return found[0]
