"""Checks this host: its devices, its drivers, its packages and the cache."""

import os
from importlib.metadata import distributions
from pathlib import Path

from tripod import loop
from tripod.supervisor.inventory import discover
from tripod.trials import host_checks
from tripod.trials.runs import Failed, laboratory
from tripod_backends import Limits
from tripod_backends.toolkit import cache_folder

_SECONDS = 300


def check_host() -> list[tuple[str, str, str]]:
    """Return a row for each check: its verdict (`ok`, `problem` or `absent`), its subject and an explanation."""
    return loop.run(_examine())


async def _examine() -> list[tuple[str, str, str]]:
    inventory = await discover()
    rows = []
    for device in inventory.devices:
        try:
            async with laboratory(device, Limits()) as child:
                await child.prove(seconds=_SECONDS)
            rows.append(("ok", device.id, f"{device.name} ran a test network correctly"))
        except Failed as error:
            rows.append(("problem", device.id, str(error)))
    rows += [("absent", backend, reason) for backend, reason in inventory.absent.items()]
    has_gpu = any(device.backend == "opencl" and device.kind == "gpu" for device in inventory.devices)
    checks = {
        "packages": host_checks.wheels({(each.name or "").lower().replace("_", "-") for each in distributions()}),
        "cache": host_checks.cache(cache_folder()),
        "drivers": host_checks.opencl_drivers(Path("/"), os.environ, has_opencl_gpu=has_gpu),
    }
    for subject, problems in checks.items():
        rows += [("problem", subject, problem) for problem in problems] or [("ok", subject, "")]
    return rows
