"""What the host has, and whether the device computes at all."""

import asyncio
import platform
from dataclasses import asdict
from importlib.metadata import distributions

from kit.checks import RECORDED, Check, Finding, NotRun
from kit.servers import card
from tripod.trials import runs
from tripod_backends import Limits, Unavailable, host
from tripod_backends.budget import size_text
from tripod_backends.cuda.cards import visible_cards

_PACKAGES = ("torch", "timm", "onnx", "numpy", "pillow", "nvidia-cudnn", "nvidia-cublas")


def checks(run):
    yield Check("system", _system)
    yield Check("NVIDIA driver and cards", _cards)
    yield Check("OpenCL platforms", _platforms)
    yield Check(f"{run.device} runs a small network correctly", lambda: _computes(run))


def _system():
    packages = {each.name: each.version for each in distributions() if (each.name or "").lower().startswith(_PACKAGES)}
    machine = f"{host.processor_name()}, {host.cpu_count()} cores, {size_text(host.total_bytes())}"
    software = ", ".join(f"{name} {version}" for name, version in sorted(packages.items()))
    detail = f"{machine}; {platform.platform()}; Python {platform.python_version()}; {software}"
    return Finding(detail, {"cores": host.cpu_count(), "packages": packages}, RECORDED)


def _cards():
    try:
        cards = visible_cards()
    except Unavailable as error:
        raise NotRun(error) from error
    lines = [
        "{} (compute capability {}.{}), ".format(each.name, *each.capability)
        + f"{size_text(each.free_bytes)} free of {size_text(each.total_bytes)}"
        for each in cards
    ]
    figures = [{key: value for key, value in asdict(each).items() if key != "uuid"} for each in cards]
    return Finding("; ".join([f"driver {cards[0].driver}", *lines]), {"cards": figures}, RECORDED)


def _platforms():
    import pyopencl

    try:
        platforms = pyopencl.get_platforms()
    except pyopencl.Error as error:
        raise NotRun(f"there is none ({error})") from error
    lines = [f"{each.version}: {', '.join(device.name for device in each.get_devices())}" for each in platforms]
    return Finding("; ".join(lines), status=RECORDED)


def _computes(run):
    async def prove(device):
        async with runs.laboratory(device, Limits()) as child:
            await child.prove()

    if run.problem:
        raise Unavailable(run.problem)
    asyncio.run(prove(device := card(run)))
    return Finding(device.name)
