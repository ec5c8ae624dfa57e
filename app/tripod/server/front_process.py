"""A front in a process of its own: what the main process may ask of it, and how it reaches the supervisor."""

import gc
import socket
from collections.abc import Awaitable, Callable
from typing import cast

from tripod import logs, loop
from tripod.config import Settings
from tripod.inference.front import Front, FrontContext
from tripod.processes import descriptors
from tripod.processes.channel import Remote
from tripod.processes.counters import SharedCounters
from tripod.server.credentials import Credentials
from tripod.server.endpoints import Endpoints
from tripod.supervisor.fronts import SupervisorHandle


class _SupervisorProxy:
    """Forwards each method of `SupervisorHandle`, all of which are asynchronous, to the main process."""

    def __init__(self, main_process: Remote[SupervisorHandle]) -> None:
        self._main_process = main_process

    def __getattr__(self, name: str) -> Callable[..., Awaitable[object]]:
        async def forward(*arguments: object, **options: object) -> object:
            return await self._main_process.call(lambda supervisor: getattr(supervisor, name)(*arguments, **options))

        return forward


class FrontProcess:
    """The object inside a front's child process. The main process calls it through a `FrontClient`."""

    front: Front
    endpoints: Endpoints

    def serve_on_loop(self, connection: socket.socket) -> None:
        """Answer the main process's calls until it closes the connection."""

        async def serve() -> None:
            main_process = Remote[SupervisorHandle](connection, self)
            self._supervisor = cast(SupervisorHandle, _SupervisorProxy(main_process))
            await main_process.lost

        loop.run(serve())

    async def start(
        self, handle: descriptors.Handle, settings: Settings, credentials: Credentials, index: int, fronts: int
    ) -> None:
        """Build the front and start its decoders. `handle` brings the listening socket and the shared memory."""
        logs.configure(settings.log_format, settings.log_level)
        listener, (counters_file, *arena) = descriptors.receive(handle)
        context = FrontContext(
            index=index,
            fronts=fronts,
            counters=SharedCounters(counters_file, index),
            arena_file=arena[0] if arena else None,
        )
        self.front = Front(settings, self._supervisor, context)
        self.endpoints = Endpoints(self.front, listener)
        await loop.together(self.front.start(), self.endpoints.build(credentials))
        gc.freeze()  # What start-up made is never garbage, and walking it would pause every request.

    def attach(self, worker: int, handle: descriptors.Handle) -> None:
        self.front.attach(worker, descriptors.receive(handle)[0])

    async def stop(self) -> None:
        await self.endpoints.stop()
        await self.front.stop()
