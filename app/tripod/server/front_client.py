"""The main process's side of a front that runs in a child process."""

import asyncio
import os
import socket
from contextlib import suppress
from typing import Self

from tripod.config import Settings
from tripod.processes import arena
from tripod.processes.parent import Child, ChildLost
from tripod.processes.peer import Peer
from tripod.supervisor.fronts import MetricsSnapshot, SupervisorHandle
from tripod.supervisor.routes import Routes

_TARGET = "tripod.server.front_process:FrontProcess"
_START_SECONDS = 240
_TALLY_SECONDS = 0.5
_LEAST_FROZEN_SECONDS = 3


class FrontClient:
    """Starts a front process and sends it calls. It owns that process, and the shared memory for its pixels."""

    def __init__(self, child: Child) -> None:
        # A front that has missed a worker or some routes would leave its requests unanswered, so it is replaced.
        self._child, self._peer = child, Peer(lambda error: child.kill(f"it could not follow the supervisor ({error})"))
        self.arena_file = arena.create()
        self.last_metrics = MetricsSnapshot()

    @classmethod
    async def spawn(cls) -> Self:
        return cls(await Child.start(_TARGET))

    async def open(
        self,
        settings: Settings,
        supervisor: SupervisorHandle,
        listener: socket.socket,
        counters_file: int,
        index: int,
        fronts: int,
    ) -> None:
        """Give the process its settings and sockets, and wait until it has started.

        Raises `UserError`, `ChildLost`, `Bug` or `OSError` if it does not start.
        """
        near, far = socket.socketpair()
        with far:
            files = [listener.fileno(), counters_file, *([] if self.arena_file is None else [self.arena_file])]
            self._child.tell("run", self._child.hand_over(far, files), settings, index, fronts)
        await self._peer.connect(near, supervisor)
        self._child.lost.add_done_callback(lambda _: self._peer.close())
        async with asyncio.timeout(_START_SECONDS):
            await self._peer.call("start")

    def attach(self, worker: int, channel: socket.socket) -> None:
        with channel:
            self._peer.tell("attach", worker, self._child.hand_over(channel))

    def publish(self, routes: Routes) -> None:
        self._peer.tell("publish", routes)

    async def accept(self) -> None:
        with suppress(ChildLost, TimeoutError):  # Watching it comes next.
            async with asyncio.timeout(_LEAST_FROZEN_SECONDS):
                await self._peer.call("accept")

    def hurry(self) -> None:
        self._peer.tell("hurry")

    async def catch_up(self, retired: str | None) -> None:
        with suppress(ChildLost):
            await self._peer.call("catch_up", retired)

    async def metrics_snapshot(self) -> MetricsSnapshot:
        """Return the front's metrics, or its previous ones if it is slow to answer."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_TALLY_SECONDS):
                await self._count()
        return self.last_metrics

    async def used_at(self) -> dict[str, float]:
        """Return when the front last used each model.

        A silent front may be busy, so this waits until it answers or has been replaced.
        """
        found: dict[str, float] = {}
        with suppress(ChildLost):
            found = await self._peer.call("used_at")
        return found

    async def _count(self) -> None:
        with suppress(ChildLost):
            self.last_metrics = await self._peer.call("metrics_snapshot")

    async def watch(self, frozen_seconds: float) -> str:
        """Wait until the front ends or freezes, and return the reason. A pause of the whole server is no freeze."""
        lost, silent_seconds = self._child.lost, 0
        counting = asyncio.create_task(self._count())
        try:
            while not (await asyncio.wait([lost], timeout=1))[0]:
                if counting.done():
                    silent_seconds, counting = 0, asyncio.create_task(self._count())
                elif (silent_seconds := silent_seconds + 1) >= max(frozen_seconds, _LEAST_FROZEN_SECONDS):
                    self._child.kill("it froze")
        finally:
            counting.cancel()
        return lost.result()

    async def stop(self) -> None:
        """Have the front stop accepting connections, and wait until its accepted requests are answered."""
        with suppress(ChildLost):
            await self._peer.call("stop")

    async def close(self) -> None:
        await self._child.close()
        if self.arena_file is not None:
            os.close(self.arena_file)
