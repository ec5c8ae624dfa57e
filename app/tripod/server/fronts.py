"""The fronts of `tripod serve`: one inside the main process, or several in processes of their own."""

import asyncio
import logging
import math
import os
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, suppress

from tripod.config import Settings
from tripod.errors import UserError
from tripod.inference.service import only_front
from tripod.loop import together
from tripod.processes import arena, counters
from tripod.processes.restarts import Restarter
from tripod.server.credentials import Credentials
from tripod.server.front_client import FRONT, FrontClient
from tripod.supervisor.supervisor import Supervisor
from tripod_backends.toolkit import host

log = logging.getLogger(__name__)

_HEAD_START_SECONDS = 0.6
# A front takes about a quarter of the processor time that an image needs outside the device.
_CORES_PER_FRONT = 4
_MOST_BY_DEFAULT = 8
_LISTING_SECONDS = 10
_CANNOT_START = "a front cannot start ({}); raise the limits on processes, open files and memory, or lower --fronts"


class OwnFront:
    """A server's only front, which runs in the main process beside the supervisor."""

    def __init__(self, settings: Settings, supervisor: Supervisor, listener: socket.socket) -> None:
        from tripod.server.endpoints import Endpoints

        self._front = only_front(settings, supervisor)
        self._endpoints = Endpoints(self._front, listener)
        self.hurry, self.reload = self._endpoints.hurry, self._endpoints.reload

    async def start(self, credentials: Credentials) -> None:
        await together(self._front.start(), self._accept(credentials))

    async def _accept(self, credentials: Credentials) -> None:
        # Importing FastAPI holds the interpreter for a while, so the workers are set going first.
        await asyncio.sleep(_HEAD_START_SECONDS)
        await self._endpoints.build(credentials)
        await self._endpoints.accept()

    async def stop(self) -> None:
        try:
            await self._endpoints.stop()
        finally:
            await self._front.stop()


class FrontPool:
    """Runs several front processes, and replaces any that ends.

    All fronts accept from one socket, so a new connection waits for whichever front is alive.
    """

    def __init__(self, settings: Settings, supervisor: Supervisor, listener: socket.socket, size: int) -> None:
        self._settings, self._supervisor, self._listener, self._size = settings, supervisor, listener, size
        self._counters_file = counters.create(size)
        self._serving: set[FrontClient] = set()
        self._restarter = Restarter(self._run_front, size, _CANNOT_START)

    async def start(self, credentials: Credentials) -> None:
        """Start every front. Raises `UserError` if one cannot start; call `stop` even then."""
        self._credentials = credentials
        await self._restarter.start()
        log.info("%d fronts share the port", self._size)

    async def _run_front(self, index: int, works: Callable[[], None]) -> None:
        """Run one front until it is lost, and then free all that it held."""
        settings, supervisor, counters_file = self._settings, self._supervisor, self._counters_file
        async with AsyncExitStack() as at_end:
            at_end.callback(lambda: counters.SharedCounters(counters_file, index).clear())
            if (arena_file := arena.create()) is not None:
                at_end.callback(os.close, arena_file)
            front = await at_end.enter_async_context(aclosing(await FrontClient.start(FRONT)))
            credentials = self._credentials
            await front.open(
                settings, credentials, supervisor, self._listener, counters_file, arena_file, index, self._size
            )
            while credentials is not self._credentials:  # SIGHUP came while this front was starting.
                await front.reload(credentials := self._credentials)
            if self._restarter.is_draining:
                return
            self._serving.add(front)
            at_end.callback(self._serving.remove, front)
            at_end.callback(lambda: supervisor.fronts.leave(front, front.last_metrics))
            supervisor.fronts.join(front)
            await front.accept()
            works()
            reason = await front.watch(settings.batch_timeout)
            if not self._restarter.is_draining:
                log.warning("Replacing a front, whose connections are lost, because %s", reason)

    async def reload(self, credentials: Credentials) -> None:
        """Give new credentials to every front, and to those that start later.

        Raises `UserError` if the fronts refuse the certificate.
        """
        self._credentials = credentials
        await asyncio.gather(*(front.reload(credentials) for front in self._serving))

    def hurry(self) -> None:
        for front in self._serving:
            front.hurry()

    async def stop(self) -> None:
        """Wait until the accepted requests are answered, and then end the front processes."""
        self._restarter.is_draining = True
        self._listener.close()
        await asyncio.gather(*(front.stop() for front in self._serving))
        await self._restarter.stop()
        os.close(self._counters_file)


Fronts = OwnFront | FrontPool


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
