"""Starts a child process, and sends it calls over a socket.

This is not `multiprocessing`, whose spawn runs the user's main module again in every child and leaves a tracker
process behind.
"""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, aclosing, closing, suppress
from typing import Generic, Self

from tripod.processes import system
from tripod.processes.channel import ChildLost as ChildLost
from tripod.processes.channel import R, Remote, T
from tripod.processes.descriptors import DescriptorSender, Handle

# numpy's BLAS would start a spinning thread for each of the host's processors, in children that hardly use it.
# torch asks for the user's name as it loads, and a container's user may have none.
_USER = {"USER": f"tripod-{os.getuid()}"} if hasattr(os, "getuid") else {}
_ENVIRONMENT = {**_USER, "OPENBLAS_NUM_THREADS": "1"}
# A process stuck inside a driver can outlive SIGKILL, and must not hold up its replacement.
_EXIT_SECONDS = 5
_LOWEST_PRIORITY = 19
# A closed connection nearly always means an exit, whose status is the better reason.
_LAST_WORDS_SECONDS = 0.5
_IDLE_SECONDS = 300


class Target(str, Generic[T]):
    """The class `T` that a child runs, written as `module:Class` so that the parent never imports it."""


class Child(Remote[T]):
    """Owns one child process, and calls the methods of the object that runs in it."""

    def __init__(self, connection: socket.socket, process: asyncio.subprocess.Process, sender: DescriptorSender):
        super().__init__(connection)
        self._process, self._sender, self.pid = process, sender, process.pid
        self._exit = self._loop.create_task(self._wait_for_exit())

    @classmethod
    async def start(cls, target: Target[T], files: Sequence[int] = ()) -> Self:
        """Starts a child that inherits `files`. Its input is its socket, and all that it prints goes to stderr."""
        near, far = system.socket_pair()
        with far, ExitStack() as on_failure:
            on_failure.enter_context(near)
            sender = on_failure.enter_context(closing(DescriptorSender()))
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tripod.processes.child", str(target)),
                stdin=asyncio.subprocess.PIPE if sys.platform == "win32" else far.fileno(),
                stdout=2,
                env={**_ENVIRONMENT, **os.environ},
                start_new_session=os.name == "posix",
                pass_fds=[*sender.inherited, *files],
            )
            if process.stdin:  # A socket cannot be a standard stream on Windows.
                process.stdin.write(bytes(sender.send(process.pid, far, ())))
                process.stdin.close()
            on_failure.pop_all()
        return cls(near, process, sender)

    def hand_over(self, connection: socket.socket, files: Sequence[int] = ()) -> Handle:
        """Sends the child copies of a socket and files. A call must then pass the handle to `descriptors.receive`."""
        try:
            return self._sender.send(self.pid, connection, files)
        except OSError as error:
            self.kill(f"it could not be given a connection ({error})")
            return b""

    def connection_lost(self, exc: Exception | None) -> None:
        self._loop.call_later(_LAST_WORDS_SECONDS, super().connection_lost, exc)

    async def _wait_for_exit(self) -> None:
        code = await self._process.wait()
        self.kill(f"it was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"it exited with {code}")

    def kill(self, reason: str) -> None:
        if not self.lost.done() and self._process.returncode is None:
            with suppress(ProcessLookupError):
                self._process.kill()
        self._sender.close()
        super().kill(reason)

    async def aclose(self) -> None:
        """Kills the child, and waits until it has exited."""
        self.kill("the server is stopping")
        await asyncio.wait([self._exit], timeout=_EXIT_SECONDS)
        await self.closed()


class OnDemandChild(Generic[T]):
    """A child that is started by a call that finds none running, and ends when idle. Callers must take turns."""

    def __init__(self, target: Target[T]) -> None:
        self._target = target
        self._child: Child[T] | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def call(self, method: Callable[[T], R], *, seconds: float) -> R:
        if self._idle:
            self._idle.cancel()
        if not self._child or self._child.lost.done():
            self._child = await Child.start(self._target)
        try:
            return await self._child.call(method, thread="main", seconds=seconds)
        finally:
            self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._child.kill, "it was idle")

    async def stop(self) -> None:
        if self._child:
            await self._child.aclose()


async def run_once(
    target: Target[T], method: Callable[[T], R], *, seconds: float | None = None, idly: bool = False
) -> R:
    """Makes one call in a child of its own. With `idly`, the child uses only processor time that nothing else wants."""
    async with aclosing(await Child.start(target)) as child:
        if idly:
            with suppress(AttributeError, OSError):
                os.setpriority(os.PRIO_PROCESS, child.pid, _LOWEST_PRIORITY)
        return await child.call(method, thread="main", seconds=seconds)
