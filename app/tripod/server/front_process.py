"""A front in a process of its own: what the main process may ask of it, and how it reaches the supervisor."""

import gc
import socket
from collections.abc import Sequence

from tripod import logs, loop
from tripod.config import Settings
from tripod.inference.front import Front, FrontContext
from tripod.models.words import Words
from tripod.processes import door
from tripod.processes.counters import SharedCounters
from tripod.processes.peer import Peer
from tripod.server.endpoints import Endpoints
from tripod.supervisor.fronts import ServerSnapshot
from tripod.supervisor.routes import ServedModel


class SupervisorClient:
    """Forwards a front's calls to the supervisor, which runs in the main process."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    async def server_snapshot(self) -> ServerSnapshot:
        server_snapshot: ServerSnapshot = await self._peer.call("server_snapshot")
        return server_snapshot

    async def encode(self, words: Words, phrases: Sequence[str]) -> list[bytes]:
        vectors: list[bytes] = await self._peer.call("encode", words, phrases)
        return vectors

    async def available(self) -> dict[str, list[str]]:
        versions: dict[str, list[str]] = await self._peer.call("available")
        return versions

    async def imported(self) -> list[ServedModel]:
        models: list[ServedModel] = await self._peer.call("imported")
        return models

    async def describe(self, name: str, version: str | None) -> ServedModel:
        model: ServedModel = await self._peer.call("describe", name, version)
        return model

    async def load_on_demand(self, name: str, version: str | None) -> None:
        await self._peer.call("load_on_demand", name, version)

    async def load(self, name: str, version: str | None) -> ServedModel:
        model: ServedModel = await self._peer.call("load", name, version)
        return model

    async def unload(self, name: str) -> None:
        await self._peer.call("unload", name)


class _Served:
    """The methods of a front that the main process calls through `FrontClient`."""

    def __init__(self, front: Front, listener: socket.socket) -> None:
        self._front, self._endpoints = front, Endpoints(front, listener)
        self.publish, self.catch_up, self.metrics_snapshot = front.publish, front.catch_up, front.metrics_snapshot
        self.used_at = front.used_at
        self.accept, self.hurry = self._endpoints.accept, self._endpoints.hurry

    async def start(self) -> None:
        await loop.together(self._front.start(), self._endpoints.build())
        gc.freeze()  # What start-up made is never garbage, and walking it would pause every request.

    def attach(self, worker: int, parcel: door.Parcel) -> None:
        self._front.attach(worker, door.receive(parcel)[0])

    async def stop(self) -> None:
        await self._endpoints.stop()
        await self._front.stop()


class FrontProcess:
    """The entry point of a front's child process."""

    def run(self, parcel: door.Parcel, settings: Settings, index: int, fronts: int) -> None:
        """Run a front until the main process closes the connection to it."""
        logs.configure(settings.log_format, settings.log_level)
        channel, (listener, counters_file, *arena) = door.receive(parcel)
        context = FrontContext(
            index=index,
            fronts=fronts,
            counters=SharedCounters(counters_file, index),
            arena_file=arena[0] if arena else None,
        )

        async def serve() -> None:
            peer = Peer()
            front = Front(settings, SupervisorClient(peer), context)
            await peer.connect(channel, _Served(front, socket.socket(fileno=listener)))
            await peer.closed.wait()

        loop.run(serve())
