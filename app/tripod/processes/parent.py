"""Starts a child process, and sends it calls over its standard streams.

This is not `multiprocessing`, whose spawn runs the user's main module again in every child and leaves a tracker
process behind.
"""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self, cast

from tripod.processes import system
from tripod.processes.door import Door, Parcel
from tripod.processes.frames import Unpacker, pack

# numpy's BLAS would start a spinning thread for each of the host's processors, in children that hardly use it.
# torch asks for the user's name as it loads, and a container's user may have none.
_USER = {"USER": f"tripod-{os.getuid()}"} if hasattr(os, "getuid") else {}
_ENVIRONMENT = {**_USER, "OPENBLAS_NUM_THREADS": "1"}
# A process stuck inside a driver can outlive SIGKILL, and must not hold up its replacement.
_EXIT_SECONDS = 5
_LOWEST_PRIORITY = 19
# A closed pipe nearly always means an exit, whose status is the better reason.
_LAST_WORDS_SECONDS = 0.5


class ChildLost(Exception):
    """The process ended, or was ended for not answering."""


class Child(asyncio.SubprocessProtocol):
    """Owns one child process, and the calls to it that have no answer yet."""

    def __init__(self, door: Door) -> None:
        self._door = door
        self._loop = asyncio.get_running_loop()
        self._exited = asyncio.Event()
        self._pending: dict[
            int, tuple[asyncio.Future[Any], asyncio.TimerHandle | None, Callable[[Any], None] | None]
        ] = {}
        self._numbers = itertools.count()
        self._unpacker = Unpacker()
        self.lost: asyncio.Future[str] = self._loop.create_future()
        """Gets the reason, once the process can take no more calls."""

    @classmethod
    async def start(cls, target: str, files: Sequence[int] = ()) -> Self:
        """`target` is `module:Class`, named as text so that this process never imports it. It inherits `files`."""
        door = Door()
        try:
            transport, child = await asyncio.get_running_loop().subprocess_exec(
                lambda: cls(door),
                *(sys.executable, "-P", "-m", "tripod.processes.child", target),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None,
                env={**_ENVIRONMENT, **os.environ},
                start_new_session=os.name == "posix",
                pass_fds=[*door.far_side, *files],
            )
        except BaseException:
            door.close()
            raise
        child.connection_made(transport)
        if (pipe := transport.get_pipe_transport(0)) and not pipe.is_closing():
            system.widen((pipe.get_extra_info("pipe") or pipe.get_extra_info("socket")).fileno())
        return child

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self.pid = self._transport.get_pid()

    async def call(self, method: str, *arguments: object, lane: str | None = None, seconds: float | None = None) -> Any:
        return await self.send(method, *arguments, lane=lane, seconds=seconds)

    def send(
        self,
        method: str,
        *arguments: object,
        lane: str | None = None,
        seconds: float | None = None,
        then: Callable[[Self], None] | None = None,
    ) -> asyncio.Future[Any]:
        """The future gets what the method returned or raised, or `ChildLost`.

        A child that takes longer than `seconds` is killed. `then` is called when the child has answered. Both hold
        even if the caller has stopped waiting.
        """
        answer = self._loop.create_future()
        if self.lost.done():
            answer.set_exception(ChildLost(self.lost.result()))
            return answer
        number = next(self._numbers)
        timer = None
        if seconds is not None:
            timer = self._loop.call_later(seconds, self.kill, f"it gave no answer within {seconds:g} s")
        self._pending[number] = answer, timer, then
        self._write((number, lane, method, arguments))
        return answer

    def tell(self, method: str, *arguments: object) -> None:
        """A call that has no answer. The child is ended if it fails."""

        def check(answer: asyncio.Future[Any]) -> None:
            if error := answer.exception():
                self.kill(str(error))

        self.send(method, *arguments).add_done_callback(check)

    def hand_over(self, channel: socket.socket, files: Sequence[int] = ()) -> Parcel:
        """The child gets copies, when a call passes the parcel to `door.receive`."""
        try:
            return self._door.send(self.pid, channel, files)
        except OSError as error:
            self.kill(f"it could not be given a connection ({error})")
            return b""

    def _write(self, message: object) -> None:
        pipe = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        if pipe.is_closing():
            self._loop.call_later(_LAST_WORDS_SECONDS, self.kill, "it closed its input")
        else:
            pipe.writelines(pack(message))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        for number, result, error in self._unpacker.feed(data):
            if number not in self._pending:
                continue
            answer, timer, then = self._pending.pop(number)
            if timer:
                timer.cancel()
            if then:
                then(self)
            if answer.done():
                continue
            if error is None:
                answer.set_result(result)
            else:
                answer.set_exception(error)

    def process_exited(self) -> None:
        code = self._transport.get_returncode() or 0
        self._exited.set()
        self.kill(f"it was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"it exited with {code}")
        self._transport.close()

    def kill(self, reason: str) -> None:
        if self.lost.done():
            return
        self.lost.set_result(reason)
        self._door.close()
        if not self._exited.is_set():
            with suppress(ProcessLookupError):
                self._transport.kill()
        for answer, timer, _ in self._pending.values():
            if timer:
                timer.cancel()
            if not answer.done():
                answer.set_exception(ChildLost(reason))
        self._pending.clear()

    async def close(self, reason: str = "the server is stopping") -> None:
        self.kill(reason)
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                await self._exited.wait()


async def call_once(
    target: str, method: str, *arguments: object, seconds: float | None = None, idly: bool = False
) -> Any:
    """One call in a process of its own."""
    child = await Child.start(target)
    try:
        if idly:
            with suppress(AttributeError, OSError):
                os.setpriority(os.PRIO_PROCESS, child.pid, _LOWEST_PRIORITY)
        return await child.call(method, *arguments, lane="main", seconds=seconds)
    finally:
        await child.close()
