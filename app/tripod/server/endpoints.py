"""All the servers of one front: HTTP and, if it is asked for, gRPC."""

import asyncio
import os
import socket
from typing import TYPE_CHECKING

from tripod.inference.front import Front
from tripod.server.http import Http

if TYPE_CHECKING:
    from tripod.api.oip.grpc_server import Grpc


class Endpoints:
    """Starts and stops them together."""

    def __init__(self, front: Front, listener: socket.socket) -> None:
        self._front, self._address = front, listener.getsockname()[0]
        self._http = Http(front, listener)
        self._grpc: Grpc | None = None

    async def build(self) -> None:
        """Raises `UserError`."""
        await self._http.build()
        if self._front.settings.grpc_port is not None:
            # Children never use gRPC, and its handlers for a fork would stop its threads for each that is started.
            os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
            os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would write among the log's lines, in its own format.
            from tripod.api.oip.grpc_server import Grpc

            self._grpc = Grpc(self._front, self._address)

    async def accept(self) -> None:
        self._http.accept()
        if self._grpc:
            await self._grpc.accept()

    def hurry(self) -> None:
        """`stop` no longer waits for answers."""
        self._http.hurry()
        if self._grpc:
            self._grpc.hurry()

    async def stop(self) -> None:
        """Once accepted requests are answered."""
        await asyncio.gather(self._http.stop(), *([self._grpc.stop()] if self._grpc else []))
