"""Runs the application on a socket, from start-up to a clean stop."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
import ssl
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast
from urllib.parse import quote

import uvicorn

from tripod.api import connection
from tripod.config import Settings
from tripod.errors import UserError
from tripod.serving.service import Service

log = logging.getLogger(__name__)

EXIT_ON_FALLBACK = 3
_HEAD_START_SECONDS = 0.6
_HANG_UP_SECONDS = 2


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """`serve` handles them: uvicorn would raise the signal again at the end, and so not exit with 0."""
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
        """Closing a listener resets the connections that wait in its queue, so those are taken first."""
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


def _listen(settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        both = settings.host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"cannot listen on {settings.host}:{settings.port}: {error}; choose another --port or --host"
        ) from error


def warn_if_open(address: str, settings: Settings) -> None:
    if not ipaddress.ip_address(address).is_loopback and settings.key() is None:
        log.warning("Listening beyond loopback with no key: anyone who can reach this host may use it; set --api-key")


def _build(service: Service) -> _Server:
    from tripod.api.app import create_app

    settings = service.settings
    config = uvicorn.Config(
        create_app(service),
        http=cast(Any, connection.protocol(settings.upload_timeout, settings.request_timeout)),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=connection.KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(2 * settings.request_timeout) + 1,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise UserError(f"cannot use --tls-cert and --tls-key: {error}; give a PEM certificate and its key") from error
    return _Server(config)


async def serve(settings: Settings) -> int:
    """The exit status."""
    settings.key()  # A key file that cannot be read is refused before anything starts.
    listener = _listen(settings)
    address, port = listener.getsockname()[:2]
    warn_if_open(address, settings)
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(address, f"[{address}]" if ":" in address else address)
    url = f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"
    log.info("Listening on %s (process %d)", url, os.getpid())

    service, stopping, loop = Service(settings), asyncio.Event(), asyncio.get_running_loop()
    server: _Server | None = None

    def on_signal(*_: object) -> None:
        if server and stopping.is_set():  # A second signal does not wait.
            server.force_exit = server.should_exit = True
        if not loop.is_closed():
            loop.call_soon_threadsafe(stopping.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    running, signalled = asyncio.create_task(_run(service, url)), asyncio.create_task(stopping.wait())
    serving = None
    try:
        # Importing FastAPI holds the interpreter for a while, so the workers are set going first.
        await asyncio.wait([running], timeout=_HEAD_START_SECONDS)
        server = await asyncio.to_thread(_build, service)
        serving = asyncio.create_task(server.serve([listener]))
        await asyncio.wait([serving, running, signalled], return_when=asyncio.FIRST_COMPLETED)
        status = running.result() if running.done() else 0
        service.draining = True
        if service.started:
            log.info("Stopping, once accepted requests are answered")
            await asyncio.wait([serving], timeout=settings.drain_delay)
        return status
    finally:
        running.cancel()
        signalled.cancel()
        await asyncio.wait([running])
        try:
            if server and serving:
                server.should_exit = True
                await serving
        finally:
            await service.stop()


async def _run(service: Service, url: str) -> int:
    """Starts the service, and returns only if it has been on a fallback for too long."""
    await service.start()
    gc.freeze()  # What start-up made is never garbage, and walking it would pause every request.
    query = f"?model={quote(next(iter(service.models)))}" if len(service.models) > 1 else ""
    key = ' -H "Authorization: Bearer $TRIPOD_API_KEY"' if service.settings.key() else ""
    log.info("Ready. Open %s, or try: curl%s --data-binary @photo.jpg '%s/v1/classify%s'", url, key, url, query)
    limit_seconds, last_good = service.settings.exit_on_fallback, time.monotonic()
    if limit_seconds is None:
        await asyncio.Event().wait()
    while limit_seconds and time.monotonic() - last_good < limit_seconds:
        await asyncio.sleep(0.25)
        if all(model.on_primary for model in service.models.values()):
            last_good = time.monotonic()
    log.error("A model has had no primary device for %g s; exiting, as --exit-on-fallback asks", limit_seconds)
    return EXIT_ON_FALLBACK
