"""A wrapper for a connection's transport, which joins uvicorn's small writes."""

import asyncio
from collections.abc import Callable
from typing import Any


class BufferedTransport:
    """Sends all that was written in one turn of the event loop at once, and leaves closing the socket to `on_close`.

    uvicorn writes a response's head and body separately, which would send two packets and wake the client twice.
    """

    def __init__(self, transport: asyncio.Transport, on_close: Callable[[], None]) -> None:
        self._transport, self._on_close = transport, on_close
        self._loop = asyncio.get_running_loop()
        self._held: list[bytes] = []
        self._closing = False

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._transport, name)
        setattr(self, name, attribute)
        return attribute

    def write(self, data: bytes) -> None:
        if self._closing:
            return
        if not self._held:
            self._loop.call_soon(self._flush)
        self._held.append(data)

    def _flush(self) -> None:
        held, self._held = self._held, []
        if held and not self._transport.is_closing():
            self._transport.write(b"".join(held))

    def is_closing(self) -> bool:
        return self._closing or self._transport.is_closing()

    def close(self) -> None:
        if not self._closing:
            self._flush()
            self._closing = True
            self._on_close()
