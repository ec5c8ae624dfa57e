"""The supervisor's calls to a device's worker process."""

import asyncio
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import psutil

from tripod.processes import system
from tripod.processes.parent import Child, Target
from tripod.worker.messages import Loaded, LoadRequest, Notice, Status
from tripod_backends import Device, Limits

if TYPE_CHECKING:
    from tripod.worker.process import Worker

W = TypeVar("W", bound="Worker")

WORKER: "Target[Worker]" = Target("tripod.worker.process:Worker")
_WORKING_SHARE = 0.05


class DeviceClient(Child[W]):
    """Opens a device in a `Worker` process, and loads models there. A call that takes over `seconds` kills the worker.

    Each call raises what the worker's method raises, or `ChildLost`. Loads have a thread of their own in the worker,
    so that its status can be read meanwhile.
    """

    async def open(self, device: Device, limits: Limits, *, seconds: float) -> None:
        await self.call(lambda worker: worker.open(device, limits), thread="device", seconds=seconds)

    async def status(self) -> Status:
        return await self.call(lambda worker: worker.status(), thread="device")

    async def load(self, key: str, load_request: LoadRequest, *, seconds: float) -> Loaded:
        return await self.call(lambda worker: worker.load(key, load_request), thread="models", seconds=seconds)

    async def settle(self, key: str, *, seconds: float) -> Loaded:
        return await self.call(lambda worker: worker.settle(key), thread="models", seconds=seconds)

    async def unload(self, key: str, *, seconds: float) -> None:
        await self.call(lambda worker: worker.unload(key), thread="models", seconds=seconds)


class WorkerClient(DeviceClient["Worker"]):
    """The supervisor's side of a worker that serves fronts: it connects them, and watches the worker's health."""

    async def check(self, key: str, *, seconds: float) -> None:
        await self.call(lambda worker: worker.check(key, seconds), thread="checks", seconds=seconds)

    async def notice(self) -> Notice:
        """Waits for the worker's next notice."""
        return await self.call(lambda worker: worker.notice(), thread="notices")

    def connect(self, arena: int | None) -> socket.socket:
        """Connects a front to the worker, and returns the front's end. The worker reads its pixels from `arena`."""
        near, far = system.socket_pair()
        with far:
            handle = self.hand_over(far, [] if arena is None else [arena])
        self.tell(lambda worker: worker.connect(handle))
        return near

    async def kill_if_frozen(self, seconds: float) -> None:
        """Pings the worker for as long as it lives, and kills it once it has been silent for `seconds`.

        A long call may hold the worker's interpreter, so silence counts only while the worker does no work. Threads
        that wait for a deadlocked interpreter use a little processor time, and so does a read from a slow disk. Such
        a silence may last ten times as long.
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

    def _ping(self) -> asyncio.Future[None]:
        """Sends a ping. Its only error is the worker's loss, which is read here so that asyncio does not log it."""
        answer = self.call(lambda worker: worker.ping())
        answer.add_done_callback(asyncio.Future.exception)
        return answer
