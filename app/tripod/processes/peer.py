"""Calls in both directions between two event loops, over one socket."""

import asyncio
import inspect
import itertools
import logging
import socket
from collections.abc import Callable
from typing import Any, cast

from tripod.errors import RequestError, UserError
from tripod.processes.frames import Bug, Unpacker, pack
from tripod.processes.parent import ChildLost

log = logging.getLogger(__name__)


class Peer(asyncio.Protocol):
    """The other end may call the methods of `served`. Calls begin in the order in which they were made."""

    served: object

    def __init__(self, on_failure: Callable[[str], None] = log.error) -> None:
        """`on_failure` gets the reason when the other end fails at something that it was told, and not asked."""
        self._on_failure = on_failure
        self._unpacker = Unpacker()
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._serving: set[asyncio.Task[None]] = set()
        self.closed = asyncio.Event()

    async def connect(self, channel: socket.socket, served: object) -> None:
        self.served = served
        await asyncio.get_running_loop().create_connection(lambda: self, sock=channel)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        for answer in self._pending.values():
            if not answer.done():
                answer.set_exception(ChildLost("it closed its connection"))

    def close(self) -> None:
        self._transport.abort()

    def tell(self, method: str, *arguments: object) -> None:
        self._write((None, method, arguments))

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises what the method raised, or `ChildLost`. The method runs to its end even if this is cancelled."""
        if self.closed.is_set():
            raise ChildLost("it closed its connection")
        number = next(self._numbers)
        answer = self._pending[number] = asyncio.get_running_loop().create_future()
        self._write((number, method, arguments))
        try:
            return await answer
        finally:
            del self._pending[number]

    def _write(self, message: object) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(pack(message))

    def data_received(self, data: bytes) -> None:
        for number, method, content in self._unpacker.feed(data):
            if method is not None:
                task = asyncio.create_task(self._answer(number, method, content))
                self._serving.add(task)
                task.add_done_callback(self._serving.discard)
            elif number is None:
                self._on_failure(str(content))
            elif (answer := self._pending.get(number)) and not answer.done():
                if isinstance(content, Exception):
                    answer.set_exception(content)
                else:
                    answer.set_result(content)

    async def _answer(self, number: int | None, method: str, arguments: tuple[object, ...]) -> None:
        try:
            result = getattr(self.served, method)(*arguments)
            if inspect.isawaitable(result):
                result = await result
        except (RequestError, UserError) as error:
            result = error
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("A call between processes failed")
            result = Bug(f"{type(error).__name__}: {error}")
        if number is not None or isinstance(result, Exception):
            self._write((number, None, result))
