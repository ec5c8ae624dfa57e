"""The channel between two processes, as an event loop uses it: typed messages over a socket, and calls made of them.

`blocking` has the same channel's end for a process that works on threads.
"""

import asyncio
import inspect
import itertools
import logging
import socket
from collections.abc import Callable, Coroutine
from operator import attrgetter
from typing import Any, Generic, Self, TypeVar, cast, overload

from tripod.loop import BackgroundTasks
from tripod.processes.frames import Answer, Bug, Call, Data, Unpacker, pack, sendable

log = logging.getLogger(__name__)

Sent = TypeVar("Sent")
Received = TypeVar("Received")
T = TypeVar("T")
R = TypeVar("R")


class ChildLost(Exception):
    """The other process ended, or was ended for not answering."""


class Channel(asyncio.Protocol, Generic[Sent, Received]):
    """Sends messages over a socket that it owns, and passes each message that arrives to `receive`."""

    def __init__(self, connection: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._unpacker = Unpacker()
        self._transport: asyncio.Transport | None = None
        self._sent_early: list[Data] = []
        self._is_aborted = False
        self._connecting = self._loop.create_task(self._loop.create_connection(lambda: self, sock=connection))

    def receive(self, message: Received) -> None:
        raise NotImplementedError

    def send(self, message: Sent) -> None:
        if self._transport is None:
            self._sent_early += pack(message)
        elif not self._transport.is_closing():
            self._transport.writelines(pack(message))

    def abort(self) -> None:
        self._is_aborted = True
        if self._transport:
            self._transport.abort()

    async def closed(self) -> None:
        """After `abort`, waits until the socket has been closed."""
        await asyncio.wait([self._connecting])
        await asyncio.sleep(0)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, early, self._sent_early = cast(asyncio.Transport, transport), self._sent_early, []
        if self._is_aborted:
            self.abort()
        elif early:
            self._transport.writelines(early)

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            self.receive(message)


class _Recorder:
    """Stands in for the object in the other process. Calling one of its methods returns that call's description."""

    def __init__(self, path: str = "") -> None:
        self.__path = path

    def __getattr__(self, name: str) -> "_Recorder":
        return _Recorder(f"{self.__path}.{name}")

    def __call__(self, /, *arguments: object, **options: object) -> tuple[str, tuple[object, ...], dict[str, object]]:
        return self.__path[1:], arguments, options


class Remote(Channel[Call | Answer, Call | Answer], Generic[T]):
    """Calls the methods of an object of type `T` in another process, which may in turn call the methods of `served`.

    A call is written as a lambda that makes one method call, as in `call(lambda worker: worker.unload(key))`, so that
    mypy checks its name, its arguments and its result. Calls begin in the order in which they were made.
    """

    def __init__(self, connection: socket.socket, served: object = None) -> None:
        super().__init__(connection)
        self.served = served
        self.lost: asyncio.Future[str] = self._loop.create_future()
        """Gets the reason, once the other process can take no more calls."""
        self._numbers = itertools.count()
        self._pending: dict[int, tuple[asyncio.Future[Any], asyncio.Handle | None, Callable[[Any], None] | None]] = {}
        self._answering = BackgroundTasks()

    @overload
    def call(
        self, method: Callable[[T], Coroutine[Any, Any, R]], *, seconds: float | None = None
    ) -> asyncio.Future[R]: ...

    @overload
    def call(
        self,
        method: Callable[[T], R],
        *,
        thread: str | None = None,
        seconds: float | None = None,
        then: Callable[[Self], None] | None = None,
    ) -> asyncio.Future[R]: ...

    def call(
        self,
        method: Callable[[Any], Any],
        *,
        thread: str | None = None,
        seconds: float | None = None,
        then: Callable[[Self], None] | None = None,
    ) -> asyncio.Future[Any]:
        """Returns a future that gets what the method returned or raised, or `ChildLost`.

        A child that works on threads runs the call on the named `thread`, or else on the one that reads its socket.
        A process that takes longer than `seconds` is killed, and `then` is called once it has answered. Both hold even
        if the caller has stopped waiting.
        """
        answer = self._loop.create_future()
        if self.lost.done():
            answer.set_exception(ChildLost(self.lost.result()))
            return answer
        number, timer = next(self._numbers), None
        name, arguments, options = method(_Recorder())
        self.send((number, thread, name, arguments, options))
        if seconds is not None:
            timer = self._loop.call_later(seconds, self.kill, f"it gave no answer within {seconds:g} s")
        self._pending[number] = answer, timer, then
        return answer

    def tell(self, method: Callable[[T], object]) -> None:
        """Makes a call that nobody waits for. If it fails, the other process is out of step, and so is killed."""

        def check(answer: asyncio.Future[object]) -> None:
            if error := answer.exception():
                self.kill(str(error))

        self.call(method).add_done_callback(check)

    def kill(self, reason: str) -> None:
        """Gives up on the other process, and fails every call that has no answer yet."""
        if self.lost.done():
            return
        self.lost.set_result(reason)
        self.abort()
        for answer, timer, _ in self._pending.values():
            if timer:
                timer.cancel()
            if not answer.done():
                answer.set_exception(ChildLost(reason))
        self._pending.clear()

    def connection_lost(self, exc: Exception | None) -> None:
        self.kill("it closed its connection")

    def receive(self, message: Call | Answer) -> None:
        if len(message) == 5:
            self._answering.spawn(self._answer(message))
        elif pending := self._pending.pop(message[0], None):
            (answer, timer, then), (_, result, error) = pending, message
            if timer:
                timer.cancel()
            if then:
                then(self)
            if not answer.done():
                answer.set_exception(error) if error else answer.set_result(result)

    async def _answer(self, call: Call) -> None:
        number, _, method, arguments, options = call
        try:
            result = attrgetter(method)(self.served)(*arguments, **options)
            self.send((number, await result if inspect.isawaitable(result) else result, None))
        except Exception as error:
            if isinstance(sent := sendable(error), Bug) and not isinstance(error, OSError):
                log.exception("A call between processes failed")
            self.send((number, None, sent))
