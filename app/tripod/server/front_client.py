"""The main process's side of a front that runs in a child process."""

import asyncio
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

from tripod.config import Settings
from tripod.processes.channel import ChildLost
from tripod.processes.parent import Child, Target
from tripod.server.credentials import Credentials
from tripod.supervisor.fronts import MetricsSnapshot, SupervisorHandle
from tripod.supervisor.routes import Routes

if TYPE_CHECKING:
    from tripod.server.front_process import FrontProcess

FRONT: "Target[FrontProcess]" = Target("tripod.server.front_process:FrontProcess")
_START_SECONDS = 240
_METRICS_SECONDS = 0.5
_LEAST_FROZEN_SECONDS = 3


class FrontClient(Child["FrontProcess"]):
    """Owns a front process, and sends it calls. A front that fails to take a worker or new routes is killed."""

    arena_file: int | None = None
    last_metrics = MetricsSnapshot()

    async def open(
        self,
        settings: Settings,
        credentials: Credentials,
        supervisor: SupervisorHandle,
        listener: socket.socket,
        counters_file: int,
        arena_file: int | None,
        index: int,
        fronts: int,
    ) -> None:
        """Give the process its settings, its socket and its shared memory, and wait until it has started.

        Raises `UserError`, `ChildLost` or `Bug` if the front does not start.
        """
        self.served, self.arena_file = supervisor, arena_file
        handle = self.hand_over(listener, [counters_file, *([] if arena_file is None else [arena_file])])
        await self.call(
            lambda process: process.start(handle, settings, credentials, index, fronts), seconds=_START_SECONDS
        )

    def attach(self, worker: int, connection: socket.socket) -> None:
        with connection:
            handle = self.hand_over(connection)
        self.tell(lambda process: process.attach(worker, handle))

    def publish(self, routes: Routes) -> None:
        self.tell(lambda process: process.front.publish(routes))

    async def accept(self) -> None:
        with suppress(ChildLost, TimeoutError):  # `watch` comes next, and notices both.
            async with asyncio.timeout(_LEAST_FROZEN_SECONDS):
                await self.call(lambda process: process.endpoints.accept())

    async def reload(self, credentials: Credentials) -> None:
        """Wait until the front has new credentials, or is lost. Raises `UserError` if it refuses the certificate."""
        with suppress(ChildLost):
            await self.call(lambda process: process.endpoints.reload(credentials))

    def hurry(self) -> None:
        self.tell(lambda process: process.endpoints.hurry())

    async def catch_up(self, retired: str | None) -> None:
        with suppress(ChildLost):
            await self.call(lambda process: process.front.catch_up(retired))

    async def metrics_snapshot(self) -> MetricsSnapshot:
        """Return the front's metrics, or its previous ones if it is slow to answer."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_METRICS_SECONDS):
                await self._read_metrics()
        return self.last_metrics

    async def used_at(self) -> dict[str, float]:
        """Return when the front last used each model.

        A silent front may be busy, so this waits until the front answers or has been replaced.
        """
        with suppress(ChildLost):
            return await self.call(lambda process: process.front.used_at())
        return {}

    async def _read_metrics(self) -> None:
        with suppress(ChildLost):
            self.last_metrics = await self.call(lambda process: process.front.metrics_snapshot())

    async def watch(self, frozen_seconds: float) -> str:
        """Wait until the front ends or freezes, and return the reason. A pause of the whole server is no freeze."""
        silent_seconds, reading = 0, asyncio.create_task(self._read_metrics())
        try:
            while not (await asyncio.wait([self.lost], timeout=1))[0]:
                if reading.done():
                    silent_seconds, reading = 0, asyncio.create_task(self._read_metrics())
                elif (silent_seconds := silent_seconds + 1) >= max(frozen_seconds, _LEAST_FROZEN_SECONDS):
                    self.kill("it froze")
        finally:
            reading.cancel()
        return self.lost.result()

    async def stop(self) -> None:
        """Have the front stop accepting connections, and wait until its accepted requests are answered."""
        with suppress(ChildLost):
            await self.call(lambda process: process.stop())
