"""One HTTP connection: uvicorn's protocol, with a limit on everything that a client could make it wait for or hold."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, cast

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tripod.api.body import HAS_ARRIVED
from tripod.api.problems import problem
from tripod.server.transport import BufferedTransport

# Longer than the 60 s after which common load balancers drop an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
MOST_HEADER_BYTES = 64 << 10
# A client that was active this recently may have its next request on the way when the server stops.
_PARTING_SECONDS = 1
_LINGER_SECONDS = 5


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits on the size of headers and on slow clients.

    `stall_seconds` is how long a client may send or read nothing, and `whole_seconds` is how long a body may take.
    """

    def __init__(self, *arguments: Any, stall_seconds: float, whole_seconds: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stall_seconds, self._whole_seconds = stall_seconds, whole_seconds
        self._reading: Literal["nothing", "headers", "body"] = "nothing"
        self._bare_bytes = 0
        """How many bytes came since the last piece of a body. The parser keeps them, as headers or trailers."""
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._active_at = self._begun_at = self.loop.time()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._socket = transport
        super().connection_made(cast(asyncio.Transport, BufferedTransport(transport, self._close)))
        self._close_after(KEEP_ALIVE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reading = "nothing"
        super().connection_lost(exc)
        for timer in (self._read_timer, self._write_timer):
            if timer:
                timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self.transport.is_closing():
            self._await_rest(min(self._stall_seconds, _LINGER_SECONDS))
            return
        self._bare_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._bare_bytes > MOST_HEADER_BYTES:
            self._refuse_headers()
        elif self._reading == "headers":
            # Headers nearly always arrive whole, and then need no timer.
            if not self._read_timer:
                self._close_after(self._stall_seconds)
        elif not self._is_answering():
            self._await_client()

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_client(self) -> None:
        """Time a client that is owed no response.

        Any received byte cancels uvicorn's own timer, and only a response starts that again.
        """
        if self._reading == "body":
            self._await_rest(self._stall_seconds)
        elif not self._read_timer:
            self._close_after(KEEP_ALIVE_SECONDS)

    def _await_rest(self, stall_seconds: float) -> None:
        """Limit the wait for the rest of a request that has been answered already."""
        self._close_after(min(stall_seconds, self._begun_at + self._whole_seconds - self.loop.time()))

    def _close_after(self, seconds: float | None) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = None if seconds is None else self.loop.call_later(max(0, seconds), self._give_up)

    def _give_up(self) -> None:
        self._reading = "nothing"
        self.transport.close()
        self._close()

    def _close(self) -> None:
        """Close the socket, after reading what the client is still sending.

        Closing with unread bytes would reset the connection, and the client would lose its response.
        """
        if self._socket.is_closing():
            return
        if self._reading == "nothing":
            self._socket.close()
            self._expect_reading()  # The socket stays until all is written.
            return
        if self._socket.can_write_eof():
            self._socket.write_eof()
        self.flow.resume_reading()
        self._await_rest(min(self._stall_seconds, _LINGER_SECONDS))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._reading, self._begun_at = "headers", self.loop.time()
        self._close_after(None)

    def on_headers_complete(self) -> None:
        self._close_after(None)
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MOST_HEADER_BYTES:
            self._refuse_headers()
        else:
            self._reading, self._bare_bytes = "body", 0
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._reading == "body":
            self._bare_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._reading == "body":
            self._reading, self._bare_bytes = "nothing", 0
            cast(dict[str, object], self.scope)[HAS_ARRIVED] = True
            self._close_after(None)
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._active_at = self.loop.time()
        if self._reading == "body" and not (self._is_answering() or self.transport.is_closing()):
            self._await_client()

    def _refuse_headers(self) -> None:
        detail = (
            f"the URL and headers are over {MOST_HEADER_BYTES >> 10} KiB; send fewer cookies, and images in the body"
        )
        body = orjson.dumps(problem("headers_too_large", detail))
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/problem+json\r\n"
            b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        self.headers.clear()
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer and not self._socket.is_closing():
            self._write_timer.cancel()
            self._write_timer = None

    def _expect_reading(self) -> None:
        self._write_timer = self._write_timer or self.loop.call_later(self._stall_seconds, self._socket.abort)

    def shutdown(self) -> None:
        """Close the connection as the server stops. A request that is on its way is answered first."""
        if self._is_answering():
            super().shutdown()
        elif self._reading == "nothing":
            self._close_after(self._active_at + _PARTING_SECONDS - self.loop.time())


def protocol(stall_seconds: float, whole_seconds: float) -> Callable[..., Connection]:
    return partial(Connection, stall_seconds=stall_seconds, whole_seconds=whole_seconds)
