"""A device's worker, as the server calls it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import psutil

from tripod.processes.frames import Bulk, Data
from tripod.processes.parent import Child
from tripod.serving.messages import Loaded, Order, Outcome, Status
from tripod_backends import Device, Limits

_DEVICE_LANE = "device"
_WORKING_SHARE = 0.05


class WorkerClient(Child):
    """Each call raises what `Worker`'s does, or `ChildLost`. One that takes over `seconds` costs the worker its life.

    A model's `key` is also its lane, so everything about one model happens on one thread.
    """

    async def open(self, device: Device, limits: Limits, *, seconds: float) -> None:
        await self.call("open", device, limits, lane=_DEVICE_LANE, seconds=seconds)

    async def status(self) -> Status:
        status: Status = await self.call("status", lane=_DEVICE_LANE)
        return status

    async def load(self, key: str, order: Order, *, seconds: float) -> Loaded:
        loaded: Loaded = await self.call("load", key, order, lane=key, seconds=seconds)
        return loaded

    async def unload(self, key: str, *, seconds: float) -> None:
        try:
            await self.call("unload", key, lane=key, seconds=seconds)
        finally:
            self.close_lane(key)

    async def run(
        self, key: str, images: Sequence[Data], top_ks: Sequence[int], *, ready: bool, seconds: float | None = None
    ) -> list[Outcome]:
        arguments = [Bulk(image) for image in images], ready, top_ks
        outcomes: list[Outcome] = await self.call("run", key, *arguments, lane=key, seconds=seconds)
        return outcomes

    async def probe(self, key: str, *, seconds: float) -> None:
        await self.call("probe", key, lane=key, seconds=seconds)

    async def kill_if_frozen(self, seconds: float) -> None:
        """Until it is lost. A long call may hold its interpreter, so silence counts only while it does no work.

        Threads that wait for a deadlocked interpreter use a little time, and so does a read from a slow disk. That
        silence may last ten times as long.
        """
        silent_seconds = used_seconds = 0.0
        answer = self.send("ping")
        while silent_seconds < seconds:
            await asyncio.wait([self.lost], timeout=1)
            if self.lost.done():
                break
            if answer.done():
                silent_seconds, answer = 0, self.send("ping")
                continue
            with suppress(psutil.Error):
                before_seconds, used_seconds = used_seconds, sum(psutil.Process(self.pid).cpu_times()[:2])
                share = used_seconds - before_seconds
                silent_seconds = 0 if share > _WORKING_SHARE else silent_seconds + (0.1 if share else 1)
        if not answer.cancel():
            answer.exception()  # Seen, so that asyncio does not report it.
        self.kill("it froze")
