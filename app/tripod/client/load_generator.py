"""Sends requests to a server at a fixed rate, whether or not the earlier ones have been answered, and times them.

A request must cost far less here than on the server, which httpx's would not. So each request's bytes are built once,
and the connections are bare asyncio protocols with httptools' parser.
"""

import asyncio
import errno
import math
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import httptools
import httpx
import orjson

from tripod.client.endpoint import Endpoint

MOST_CONNECTIONS = 4096
_FIRST_CONNECTIONS = 16
_CONNECT_SECONDS = 10
_TICK_SECONDS = 0.001  # The event loop's timers are no finer.
_MOST_BODY_BYTES = 1 << 20
_LOCAL_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


@dataclass(slots=True, kw_only=True)
class Timings:
    """What happened to the requests of one run. The lists have an entry for each request, in order of arrival."""

    latencies_seconds: list[float] = field(default_factory=list)
    """From when each request was due until its answer, or NaN if it failed."""
    lags_seconds: list[float] = field(default_factory=list)
    """From when each request was due until the generator got to it."""
    errors: Counter[str] = field(default_factory=Counter)
    """The failed requests, counted by cause."""
    answered_by: set[tuple[str, str]] = field(default_factory=set)
    """The pairs of a model's version and a device that answered."""
    cpu_share: float = 0
    """The share of one core that the generator used."""
    lacked_connections: bool = False


class LoadGenerator:
    """Sends `images` to `POST /v1/classify` in turn, one in each request."""

    def __init__(
        self, endpoint: Endpoint, query: Mapping[str, str], images: Sequence[bytes], timeout_seconds: float
    ) -> None:
        self.endpoint, self.timeout_seconds = endpoint, timeout_seconds
        self._url = url = httpx.URL(f"{endpoint.url}/v1/classify", params=query)
        self._address = url.raw_host.decode(), url.port or (443 if endpoint.tls else 80)
        self.requests = [_request_bytes(url, endpoint, image) for image in images]

    async def run(self, rate: float, count: int, limit_seconds: float = math.inf) -> Timings:
        """Send `count` requests, `rate` in each second, and wait for their answers.

        The run ends early at its first error, or once over 1% of `count` have taken longer than `limit_seconds`, so
        that an overloaded server is not kept so. Raises `UserError` if the server cannot be reached.
        """
        run = _Run(self, limit_seconds, most_late=count // 100)
        try:
            try:
                for _ in range(min(count, _FIRST_CONNECTIONS)):
                    await self.connect(run)
            except OSError as error:
                raise self.endpoint.unreachable(error) from error
            return await run.send(rate, count)
        finally:
            await run.close()

    async def connect(self, run: "_Run") -> None:
        """Open a connection for `run`. All go to the address that the first one reached, so a name is resolved once."""
        tls: dict[str, Any] = {"ssl": self.endpoint.tls, "server_hostname": self._url.raw_host.decode()}
        async with asyncio.timeout(_CONNECT_SECONDS):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: _Connection(run), *self._address, **(tls if self.endpoint.tls else {})
            )
        self._address = (transport.get_extra_info("peername") or self._address)[:2]


def _request_bytes(url: httpx.URL, endpoint: Endpoint, image: bytes) -> bytes:
    headers = [(b"Content-Type", b"application/octet-stream"), *endpoint.headers]
    request = httpx.Request("POST", url, headers=headers, content=image)
    if url.userinfo:  # For a proxy that asks for a password.
        request = next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
    lines = [b"POST %b HTTP/1.1" % url.raw_path, *(b"%b: %b" % header for header in request.headers.raw)]
    return b"\r\n".join([*lines, b"", image])


class _Run:
    """One run at one rate, with its own connections. A request is known by its number, from 0."""

    def __init__(self, generator: LoadGenerator, limit_seconds: float, most_late: int) -> None:
        self._generator, self._limit_seconds, self._late_left = generator, limit_seconds, most_late
        self._timings = Timings()
        self._due_at: list[float] = []
        self._unanswered = 0
        self._all_answered = asyncio.Event()
        self._connections: set[_Connection] = set()
        self._connecting: set[asyncio.Task[None]] = set()
        self._idle: deque[_Connection] = deque()
        self._waiting: deque[int] = deque()

    async def send(self, rate: float, count: int) -> Timings:
        timings, started, cpu_started = self._timings, time.perf_counter(), time.thread_time()
        number = 0
        while number < count and self._late_left >= 0 and not timings.errors:
            now = time.perf_counter()
            while number < count and (due := started + number / rate) <= now + _TICK_SECONDS:
                self._arrive(number, due)
                number += 1
            if number < count:
                await asyncio.sleep(max(_TICK_SECONDS, due - time.perf_counter() - _TICK_SECONDS))
        timings.cpu_share = (time.thread_time() - cpu_started) / (time.perf_counter() - started)
        seconds = self._generator.timeout_seconds
        self._all_answered.clear()
        if self._unanswered:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._all_answered.wait()
        if self._unanswered:
            timings.errors[f"no answer within {seconds:g} s"] = self._unanswered
        return timings

    def _arrive(self, number: int, due: float) -> None:
        """Send a request, or have it wait for a connection. One that goes a little early is timed from then."""
        now, timings = time.perf_counter(), self._timings
        self._due_at.append(min(due, now))
        timings.lags_seconds.append(max(0, now - due))
        timings.latencies_seconds.append(math.nan)
        self._unanswered += 1
        if self._idle:
            self._send_on(self._idle.popleft(), number)
        else:
            self._waiting.append(number)
            self._add_connections()

    def _send_on(self, connection: "_Connection", number: int) -> None:
        requests = self._generator.requests
        connection.send(number, requests[number % len(requests)])

    def _add_connections(self) -> None:
        """Begin to open a connection for each waiting request that has none coming."""
        while len(self._connecting) < len(self._waiting):
            if len(self._connections) + len(self._connecting) >= MOST_CONNECTIONS:
                self._timings.lacked_connections = True
                return
            self._connecting.add(task := asyncio.create_task(self._generator.connect(self)))
            task.add_done_callback(self._connected)

    def _connected(self, task: asyncio.Task[None]) -> None:
        self._connecting.discard(task)
        if not task.cancelled() and (error := task.exception()) and self._waiting:
            self._timings.lacked_connections |= getattr(error, "errno", None) in _LOCAL_SHORTAGES
            self._waiting.popleft()
            self.fail(f"no connection ({getattr(error, 'strerror', None) or type(error).__name__})")
        self._add_connections()  # The task still counted as connecting after its connection had taken a request.

    def take_free(self, connection: "_Connection") -> None:
        """Take a connection that is new or has had its answer, and send the request that has waited longest."""
        self._connections.add(connection)
        if self._waiting:
            self._send_on(connection, self._waiting.popleft())
        else:
            self._idle.append(connection)

    def forget(self, connection: "_Connection") -> None:
        self._connections.discard(connection)
        with suppress(ValueError):
            self._idle.remove(connection)
        self._add_connections()

    def answer(self, number: int, status: int, content: bytes) -> None:
        seconds = time.perf_counter() - self._due_at[number]
        try:
            body = orjson.loads(content)
            if status != 200:
                self.fail(f"{status} {body['code']!s:.40}")
                return
            self._timings.answered_by.add((body["version"], body["results"][0]["device"]))
        except (ValueError, LookupError, TypeError):
            self.fail(f"{status}, not from Tripod")
            return
        self._timings.latencies_seconds[number] = seconds
        self._late_left -= seconds > self._limit_seconds
        self._settle()

    def fail(self, cause: str) -> None:
        self._timings.errors[cause] += 1
        self._settle()

    def _settle(self) -> None:
        self._unanswered -= 1
        if not self._unanswered:
            self._all_answered.set()

    async def close(self) -> None:
        self._waiting.clear()
        self._idle.clear()
        for task in self._connecting:
            task.cancel()
        await asyncio.gather(*self._connecting, return_exceptions=True)
        for connection in [*self._connections]:
            connection.abort()
        await asyncio.sleep(0)


class _Connection(asyncio.Protocol):
    """One kept-alive HTTP/1.1 connection, with at most one request under way. httptools calls the `on_` methods."""

    def __init__(self, run: _Run) -> None:
        self._run, self._parser = run, httptools.HttpResponseParser(self)
        self._number: int | None = None
        self._body = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._run.take_free(self)

    def send(self, number: int, request: bytes) -> None:
        self._number, self._body = number, b""
        if not self._transport.is_closing():  # Otherwise `connection_lost` is about to fail the request.
            self._transport.write(request)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.abort()

    def on_body(self, piece: bytes) -> None:
        if len(self._body) < _MOST_BODY_BYTES:
            self._body += piece

    def on_message_complete(self) -> None:
        if (number := self._number) is None or (status := self._parser.get_status_code()) < 200:
            return
        self._number = None
        self._run.answer(number, status, self._body)
        if self._parser.should_keep_alive():
            self._run.take_free(self)
        else:
            self._transport.abort()

    def abort(self) -> None:
        self._number = None
        self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._number is not None:
            self._run.fail("connection lost")
        self._run.forget(self)
