"""The main process of `tripod serve`. It opens the ports, runs the supervisor and the fronts, and stops cleanly."""

import asyncio
import gc
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote

from tripod.config import Settings
from tripod.errors import UserError
from tripod.inference import prediction_log
from tripod.loop import together
from tripod.server.credentials import Credentials, read_again, read_credentials
from tripod.server.fronts import Fronts, open_fronts
from tripod.server.systemd import Notifier
from tripod.supervisor.routes import VersionRoute
from tripod.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)

EXIT_ON_FALLBACK = 3


def _listen(settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        both = settings.host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"cannot listen on {settings.host}:{settings.port}: {error}; choose another --port or --host"
        ) from error


def _reserve(settings: Settings, listener: socket.socket) -> socket.socket:
    """Check that the gRPC port is free, and return a socket that reserves it.

    Each front binds that port itself with SO_REUSEPORT, which would silently share it with another server.
    """
    if importlib.util.find_spec("grpc") is None:
        raise UserError("--grpc-port needs gRPC; run: pip install 'tripod-server[grpc]'")
    address = listener.getsockname()[0]
    try:
        with socket.create_server((address, settings.grpc_port), family=listener.family) as alone:
            port = alone.getsockname()[1]
        kept = socket.socket(listener.family)
        if hasattr(socket, "SO_REUSEPORT"):
            kept.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        kept.bind((address, port))
    except OSError as error:
        raise UserError(
            f"cannot listen on {settings.host}:{settings.grpc_port}: {error}; choose another --grpc-port"
        ) from error
    return kept


def warn_if_open(address: str, settings: Settings) -> None:
    if not ipaddress.ip_address(address).is_loopback and not settings.needs_key:
        log.warning("Listening beyond loopback with no key: anyone who can reach this host may use it; set --api-key")


async def serve(settings: Settings) -> int:
    """Run the server until a signal or `--exit-on-fallback` stops it, and return the exit status."""
    credentials = read_credentials(settings)
    if settings.prediction_log:
        prediction_log.check(settings.prediction_log)
    systemd = Notifier()
    listener = _listen(settings)
    address, port = listener.getsockname()[:2]
    warn_if_open(address, settings)
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(address, f"[{address}]" if ":" in address else address)
    url = f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"
    log.info("Listening on %s (process %d)", url, os.getpid())

    grpc_port = None if settings.grpc_port is None else _reserve(settings, listener)
    if grpc_port:
        settings = settings.model_copy(update={"grpc_port": grpc_port.getsockname()[1]})
        log.info("Serving gRPC on %s:%d", host, settings.grpc_port)
        if not hasattr(socket, "SO_REUSEPORT"):
            grpc_port.close()

    supervisor, loop = Supervisor(settings), asyncio.get_running_loop()
    stopping, hurried, hung_up = asyncio.Event(), asyncio.Event(), asyncio.Event()
    fronts: Fronts | None = None
    reloading: asyncio.Task[None] | None = None

    def on_signal() -> None:
        if fronts and stopping.is_set():  # A second signal does not wait.
            hurried.set()
            fronts.hurry()
        stopping.set()

    def on_hang_up() -> None:
        hung_up.set()
        supervisor.rescan()

    async def start_fronts() -> None:
        nonlocal fronts, reloading
        fronts = await open_fronts(settings, supervisor, listener)
        await fronts.start(credentials)
        if settings.needs_key or settings.tls_cert or settings.prediction_log:
            reloading = asyncio.create_task(_keep_reloading(settings, credentials, fronts, hung_up))

    async def run() -> int:
        await together(supervisor.start(), start_fronts())
        gc.freeze()  # What start-up made is never garbage, and walking it would pause every request.
        _greet(settings, supervisor, url)
        systemd.tell("READY=1", f"STATUS=Serving on {url}")
        return await _until_too_long_on_fallback(settings, supervisor)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(on_signal))
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: stopping.is_set() or loop.call_soon_threadsafe(on_hang_up))
    running, signalled = asyncio.create_task(run()), asyncio.create_task(stopping.wait())
    try:
        await asyncio.wait([running, signalled], return_when=asyncio.FIRST_COMPLETED)
        status = running.result() if running.done() else 0
        supervisor.drain()
        systemd.tell("STOPPING=1", "STATUS=Answering the accepted requests")
        if supervisor.routes.started:
            log.info("Stopping, once accepted requests are answered")
            with suppress(TimeoutError):
                async with asyncio.timeout(settings.drain_delay):
                    await hurried.wait()
        return status
    finally:
        running.cancel()
        signalled.cancel()
        if reloading:
            reloading.cancel()
        await asyncio.wait([running])
        try:
            if fronts:
                await fronts.stop()
        finally:
            await supervisor.stop()
            if grpc_port:
                grpc_port.close()


async def _keep_reloading(settings: Settings, credentials: Credentials, fronts: Fronts, hung_up: asyncio.Event) -> None:
    """After each SIGHUP, give the fronts the keys and the certificate as their files are now."""
    while True:
        await hung_up.wait()
        hung_up.clear()
        try:
            credentials = await _reload(settings, credentials, fronts)
        except Exception:  # The next SIGHUP must still be able to withdraw a key.
            log.exception("Reloading failed, and some fronts may have the old keys; send SIGHUP again")


async def _reload(settings: Settings, old: Credentials, fronts: Fronts) -> Credentials:
    new = await asyncio.to_thread(read_again, settings, old)
    try:
        await fronts.reload(new)
    except UserError as error:
        log.error("Keeping the old certificate: %s", error)
        await fronts.reload(new := replace(new, certificate=old.certificate))
    changed = " The certificate is new." * (new.certificate != old.certificate)
    log.info("Reloaded. Keys in use: %d.%s", len(new.keys.by_digest), changed)
    return new


def _defaults(supervisor: Supervisor) -> list[VersionRoute]:
    return [model.default for model in supervisor.routes.models.values()]


def _greet(settings: Settings, supervisor: Supervisor, url: str) -> None:
    names = [each.name for each in _defaults(supervisor) if each.answers]
    query = f"?model={quote(names[0])}" if names and len(supervisor.routes.models) > 1 else ""
    key = ' -H "Authorization: Bearer $TRIPOD_API_KEY"' if settings.needs_key else ""
    log.info("Ready. Open %s, or try: curl%s --data-binary @photo.jpg '%s/v1/classify%s'", url, key, url, query)


async def _until_too_long_on_fallback(settings: Settings, supervisor: Supervisor) -> int:
    limit_seconds, last_good = settings.exit_on_fallback, time.monotonic()
    if limit_seconds is None:
        await asyncio.Event().wait()
    while limit_seconds and time.monotonic() - last_good < limit_seconds:
        await asyncio.sleep(0.25)
        if all(each.on_primary or (each.state == "failed" and not each.key) for each in _defaults(supervisor)):
            last_good = time.monotonic()
    log.error("A model has had no primary device for %g s; exiting, as --exit-on-fallback asks", limit_seconds)
    return EXIT_ON_FALLBACK
