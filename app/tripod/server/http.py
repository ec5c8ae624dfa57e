"""A front's HTTP server, on a socket that is listening already."""

import asyncio
import socket
import ssl
from collections.abc import Generator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import uvicorn

from tripod.inference.front import Front
from tripod.processes.garbage import rare_collections
from tripod.server import connection
from tripod.server.credentials import Certificate

_HANG_UP_SECONDS = 2


class _Server(uvicorn.Server):
    """uvicorn's server, changed so that stopping it loses no request."""

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Leave signals to `main_process.serve`. uvicorn would raise them again at the end, and not exit with 0."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            await self._stop_listening(listener)
        await super().shutdown(sockets)
        # Only a second signal leaves any. Their requests end as they do when a client hangs up.
        for each in list(self.server_state.connections):
            each.transport.abort()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_HANG_UP_SECONDS)

    async def _stop_listening(self, listener: socket.socket) -> None:
        """Accept the connections that wait in the listener's queue, and close it. Closing alone would reset them."""
        waiting = []
        with suppress(OSError), listener.dup() as last:
            for server in self.servers:
                server.close()
            listener.close()
            last.setblocking(False)
            while True:
                waiting.append(last.accept()[0])
        state = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        protocol = partial(self.config.http_protocol_class, **state)
        handshake = _HANG_UP_SECONDS if self.config.ssl else None
        connect = partial(
            asyncio.get_running_loop().connect_accepted_socket, ssl=self.config.ssl, ssl_handshake_timeout=handshake
        )
        await asyncio.gather(
            asyncio.sleep(0.01), *(connect(protocol, each) for each in waiting), return_exceptions=True
        )


@rare_collections()
def _build(front: Front, certificate: Certificate | None) -> _Server:
    from tripod.api.app import create_app

    settings = front.settings
    config = uvicorn.Config(
        create_app(front),
        http=cast(Any, connection.protocol(settings.upload_timeout, settings.request_timeout)),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=connection.KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(2 * settings.request_timeout) + 1,
    )
    config.load()
    config.ssl = certificate.context() if certificate else None
    return _Server(config)


class HttpServer:
    """Runs uvicorn for one front, and owns the connections that it accepts."""

    def __init__(self, front: Front, listener: socket.socket) -> None:
        self._front, self._listener = front, listener
        self._server: _Server | None = None
        self._serving: asyncio.Task[None] | None = None

    async def build(self, certificate: Certificate | None) -> None:
        """Create the application and its server, which uses TLS if it is given a certificate."""
        self._server = await asyncio.to_thread(_build, self._front, certificate)

    def replace_certificate(self, certificate: Certificate) -> None:
        """Show new connections another certificate. Open connections are not disturbed."""
        assert self._server and self._server.config.ssl
        context = certificate.context()

        def switch(handshake: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            handshake.context = context

        # The listener keeps its first context. Loading into that one would leave an old RSA certificate beside a new
        # EC one. OpenSSL calls this for every handshake, also when the client names no server.
        self._server.config.ssl.sni_callback = switch

    def accept(self) -> None:
        assert self._server is not None
        self._serving = asyncio.create_task(self._server.serve([self._listener]))

    def hurry(self) -> None:
        """Make `stop` return without waiting for unanswered requests."""
        if self._server:
            self._server.force_exit = self._server.should_exit = True

    async def stop(self) -> None:
        """Stop accepting connections, and wait until the accepted requests are answered."""
        if self._server and self._serving:
            self._server.should_exit = True
            await self._serving
