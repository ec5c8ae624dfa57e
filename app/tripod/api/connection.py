"""One HTTP connection: uvicorn's protocol, with a limit on slow headers and fewer packets."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Longer than the 60 s after which common load balancers drop an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75


class _Corked:
    """A transport that sends what one turn of the event loop wrote together.

    uvicorn writes a response's head and body apart, which is two packets and wakes the client twice.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._held: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._transport, name)
        setattr(self, name, attribute)
        return attribute

    def write(self, data: bytes) -> None:
        if not self._held:
            self._loop.call_soon(self._flush)
        self._held.append(data)

    def _flush(self) -> None:
        held, self._held = self._held, []
        if held and not self._transport.is_closing():
            self._transport.write(b"".join(held))

    def close(self) -> None:
        self._flush()
        self._transport.close()


def protocol(header_seconds: float) -> type[HttpToolsProtocol]:
    class Impatient(HttpToolsProtocol):
        """uvicorn waits for a request's headers for ever."""

        _timer: asyncio.TimerHandle | None = None
        _reading_headers = False

        def _expect_headers(self, seconds: float | None) -> None:
            if self._timer:
                self._timer.cancel()
            self._timer = None if seconds is None else self.loop.call_later(seconds, self.transport.close)

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(cast(asyncio.Transport, _Corked(transport)))
            self._expect_headers(KEEP_ALIVE_SECONDS)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            # Headers nearly always arrive whole, and then need no timer.
            if self._reading_headers and not self._timer:
                self._expect_headers(header_seconds)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._reading_headers = True
            self._expect_headers(None)

        def on_headers_complete(self) -> None:
            self._reading_headers = False
            self._expect_headers(None)
            super().on_headers_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._expect_headers(None)
            super().connection_lost(exc)

    return Impatient
