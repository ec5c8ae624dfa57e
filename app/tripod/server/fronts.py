"""The fronts of `tripod serve`: one inside the main process, or several in processes of their own."""

import asyncio
import logging
import math
import os
import socket
from contextlib import suppress

from tripod.config import Settings
from tripod.errors import UserError
from tripod.inference.service import only_front
from tripod.loop import together
from tripod.processes import counters
from tripod.processes.frames import Bug
from tripod.processes.parent import ChildLost
from tripod.server.front_client import FrontClient
from tripod.supervisor.supervisor import Supervisor
from tripod_backends.toolkit import host

log = logging.getLogger(__name__)

_HEAD_START_SECONDS = 0.6
# A front takes about a quarter of the processor time that an image needs outside the device.
_CORES_PER_FRONT = 4
_MOST_BY_DEFAULT = 8
_LISTING_SECONDS = 10
_START_ATTEMPTS = 3


class OwnFront:
    """A server's only front, which runs in the main process beside the supervisor."""

    def __init__(self, settings: Settings, supervisor: Supervisor, listener: socket.socket) -> None:
        from tripod.server.endpoints import Endpoints

        self._front = only_front(settings, supervisor)
        self._endpoints = Endpoints(self._front, listener)
        self.hurry = self._endpoints.hurry

    async def start(self) -> None:
        await together(self._front.start(), self._accept())

    async def _accept(self) -> None:
        # Importing FastAPI holds the interpreter for a while, so the workers are set going first.
        await asyncio.sleep(_HEAD_START_SECONDS)
        await self._endpoints.build()
        await self._endpoints.accept()

    async def stop(self) -> None:
        try:
            await self._endpoints.stop()
        finally:
            await self._front.stop()


class FrontPool:
    """Runs several front processes, and replaces any that ends.

    All accept from one socket, so a new connection waits for whichever front is alive.
    """

    def __init__(self, settings: Settings, supervisor: Supervisor, listener: socket.socket, size: int) -> None:
        self._settings, self._supervisor, self._listener, self._size = settings, supervisor, listener, size
        self._counters_file = counters.create(size)
        self._serving: set[FrontClient] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._stopping = asyncio.Event()

    async def start(self) -> None:
        """Start every front. Raises `UserError` if one cannot start; call `stop` even then."""
        started: list[asyncio.Future[str | None]] = [asyncio.Future() for _ in range(self._size)]
        self._keepers = [asyncio.create_task(self._keep(index, each)) for index, each in enumerate(started)]
        for each in started:
            if reason := await each:
                raise UserError(reason)
        log.info("%d fronts share the port", self._size)

    async def _keep(self, index: int, started: asyncio.Future[str | None]) -> None:
        """Keep one front running under `index`, with a growing pause after each failed start.

        `started` gets None when the first such front works, or else the reason why none does.
        """
        failures = 0
        while not self._stopping.is_set():
            try:
                await self._run_one(index, started)
                failures = 0
            except (UserError, ChildLost, Bug, OSError) as error:
                failures += 1
                reason = str(error) if isinstance(error, UserError) else _cannot_start(error)
                if started.done():
                    log.warning("%s", reason)
                elif isinstance(error, UserError) or failures >= _START_ATTEMPTS:
                    started.set_result(reason)
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(0.1 * 2 ** min(failures, 8), 10)):
                        await self._stopping.wait()

    async def _run_one(self, index: int, started: asyncio.Future[str | None]) -> None:
        front = await FrontClient.spawn()
        try:
            await front.open(self._settings, self._supervisor, self._listener, self._counters_file, index, self._size)
            if self._stopping.is_set():
                return
            self._serving.add(front)
            self._supervisor.fronts.join(front)
            await front.accept()
            if not started.done():
                started.set_result(None)
            reason = await front.watch(self._settings.batch_timeout)
            if not self._stopping.is_set():
                log.warning("Replacing a front, whose connections are lost, because %s", reason)
        finally:
            if front in self._serving:
                self._serving.remove(front)
                self._supervisor.fronts.leave(front, front.last_metrics)
            await front.close()
            counters.SharedCounters(self._counters_file, index).clear()

    def hurry(self) -> None:
        for front in self._serving:
            front.hurry()

    async def stop(self) -> None:
        """Wait until the accepted requests are answered, and then end the front processes."""
        self._stopping.set()
        self._listener.close()
        await asyncio.gather(*(front.stop() for front in self._serving))
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        os.close(self._counters_file)


Fronts = OwnFront | FrontPool


def _cannot_start(error: Exception) -> str:
    return f"a front cannot start ({error}); raise the limits on processes, open files and memory, or lower --fronts"


def usual_fronts(cores: int, *, has_gpu: bool) -> int:
    return min(math.ceil(cores / _CORES_PER_FRONT), _MOST_BY_DEFAULT) if has_gpu else 1


async def open_fronts(settings: Settings, supervisor: Supervisor, listener: socket.socket) -> Fronts:
    size, can_share = settings.fronts, os.name == "posix"
    if size is None and can_share and usual_fronts(host.cpu_count(), has_gpu=True) > 1:
        has_gpu = True  # Only a driver takes long to list, and until there is a front, no probe is answered.
        with suppress(TimeoutError):
            async with asyncio.timeout(_LISTING_SECONDS):
                has_gpu = any(device.kind != "cpu" for device in await supervisor.fleet.planned())
        size = usual_fronts(host.cpu_count(), has_gpu=has_gpu)
    if size is None or size == 1:
        return OwnFront(settings, supervisor, listener)
    if not can_share:
        raise UserError("this system cannot share a port between processes; leave --fronts out")
    return FrontPool(settings, supervisor, listener, size)
