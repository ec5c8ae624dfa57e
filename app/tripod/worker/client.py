"""A device's worker, as the supervisor calls it."""

import asyncio
import socket
from contextlib import suppress

import psutil

from tripod.processes import system
from tripod.processes.parent import Child
from tripod.worker.messages import Loaded, LoadRequest, Notice, Status
from tripod_backends import Device, Limits

TARGET = "tripod.worker.process:Worker"
_WORKING_SHARE = 0.05


class WorkerClient(Child):
    """Each call raises what `Worker`'s does, or `ChildLost`. One that takes over `seconds` ends the worker."""

    async def open(self, device: Device, limits: Limits, *, seconds: float) -> None:
        await self.call("open", device, limits, lane="device", seconds=seconds)

    async def status(self) -> Status:
        status: Status = await self.call("status", lane="device")
        return status

    async def load(self, key: str, load_request: LoadRequest, *, seconds: float) -> Loaded:
        loaded: Loaded = await self.call("load", key, load_request, lane="models", seconds=seconds)
        return loaded

    async def settle(self, key: str, *, seconds: float) -> Loaded:
        loaded: Loaded = await self.call("settle", key, lane="models", seconds=seconds)
        return loaded

    async def unload(self, key: str, *, seconds: float) -> None:
        await self.call("unload", key, lane="models", seconds=seconds)

    async def check(self, key: str, *, seconds: float) -> None:
        await self.call("check", key, seconds, lane="checks", seconds=seconds)

    async def notice(self) -> Notice:
        """Waits for the next."""
        notice: Notice = await self.call("notice", lane="notices")
        return notice

    def connect(self, arena: int | None) -> socket.socket:
        """A front's end of a new connection to the worker, which will read that front's pixels from `arena`."""
        near, far = socket.socketpair()
        with far:
            system.widen(near.fileno())
            self.tell("connect", self.hand_over(far, [] if arena is None else [arena]))
        return near

    async def kill_if_frozen(self, seconds: float) -> None:
        """Until it is lost. A long call may hold its interpreter, so silence counts only while it does no work.

        Threads that wait for a deadlocked interpreter use a little time, and so does a read from a slow disk. That
        silence may last ten times as long.
        """
        silent_seconds = used_seconds = 0.0
        answer = self._ping()
        while silent_seconds < seconds:
            await asyncio.wait([self.lost], timeout=1)
            if self.lost.done():
                break
            if answer.done():
                silent_seconds, answer = 0, self._ping()
                continue
            with suppress(psutil.Error):
                before_seconds, used_seconds = used_seconds, sum(psutil.Process(self.pid).cpu_times()[:2])
                share = used_seconds - before_seconds
                silent_seconds = 0 if share > _WORKING_SHARE else silent_seconds + (0.1 if share else 1)
        self.kill("it froze")

    def _ping(self) -> asyncio.Future[object]:
        """Its only error is the worker's loss, which `lost` tells. It is read here, or asyncio would log it."""
        answer = self.send("ping")
        answer.add_done_callback(asyncio.Future.exception)
        return answer
