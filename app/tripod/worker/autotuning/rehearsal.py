"""Loads a variant once in a child process of low priority, before the worker does.

The slow part of that load ends up in the caches on disk. A crash or a hang there costs no request.
"""

import asyncio
import os
import threading
import time
from contextlib import suppress

import psutil

from tripod.processes.channel import ChildLost
from tripod.processes.frames import Bug
from tripod.worker.client import WORKER, DeviceClient
from tripod.worker.messages import Loaded, LoadRequest
from tripod_backends import Device, DeviceLost, Limits, OutOfMemory, UnsupportedModel
from tripod_backends.toolkit import size_text

# Requests get most of a processor that they share with the child. Any lower, and a busy server's build would never end.
_NICENESS = 4
_POLL_SECONDS = 0.1
_LONGEST_SECONDS = 1800
_LEAST_WORKING_SECONDS = 0.02


class Crashed(Exception):
    """The variant ended the child process, or hung in it."""


class Interrupted(Exception):
    """The worker needs the device for something else."""


def rehearse(
    device: Device, load_request: LoadRequest, free_bytes: int, hung_seconds: float, stop: threading.Event
) -> Loaded:
    """Raises `Crashed`, `Interrupted` once `stop` is set, or the `BackendError` with which the load was refused."""
    return asyncio.run(_rehearse(device, load_request, free_bytes, hung_seconds, stop))


async def _rehearse(
    device: Device, load_request: LoadRequest, free_bytes: int, hung_seconds: float, stop: threading.Event
) -> Loaded:
    async def load() -> Loaded:
        await child.open(device, Limits(memory_bytes=free_bytes), seconds=_LONGEST_SECONDS)
        return await child.load("rehearsal", load_request, seconds=_LONGEST_SECONDS)

    child = await DeviceClient.start(WORKER)
    with suppress(AttributeError, OSError):
        os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
    loading = asyncio.create_task(load())
    try:
        await _watch(child.pid, loading, free_bytes if device.host_memory else None, hung_seconds, stop)
        return loading.result()
    except (ChildLost, DeviceLost) as error:
        raise Crashed(f"it crashed while it was being built ({error})") from error
    except Bug as error:
        raise UnsupportedModel(f"it failed while it was being built ({error})") from error
    finally:
        loading.cancel()
        await child.aclose()


async def _watch(
    pid: int, loading: asyncio.Task[Loaded], most_bytes: int | None, hung_seconds: float, stop: threading.Event
) -> None:
    """Returns when the load has ended. A build may be slow, so the child has hung only if it does no work at all."""
    worked_at, worked_seconds = time.monotonic(), 0.0
    while not (await asyncio.wait([loading], timeout=_POLL_SECONDS))[0]:
        if stop.is_set():
            raise Interrupted
        seconds, size_bytes = _usage(pid)
        if abs(seconds - worked_seconds) > _LEAST_WORKING_SECONDS:
            worked_at, worked_seconds = time.monotonic(), seconds
        if time.monotonic() - worked_at > hung_seconds:
            raise Crashed(f"it hung for {hung_seconds:g} s while it was being built")
        if most_bytes is not None and size_bytes > most_bytes:
            raise OutOfMemory(f"building it takes more than the {size_text(most_bytes)} that is left")


def _usage(pid: int) -> tuple[float, int]:
    """The processor time and the private memory of a process and of the compilers that it has started."""
    seconds, size_bytes = 0.0, 0
    with suppress(psutil.Error):
        child = psutil.Process(pid)
        for each in [child, *child.children(recursive=True)]:
            memory = each.memory_info()
            seconds += sum(each.cpu_times()[:4])
            size_bytes += memory.rss - getattr(memory, "shared", 0)
    return seconds, size_bytes
