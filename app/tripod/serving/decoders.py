"""The pool of decoder processes."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from tripod.errors import RequestError
from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits, NeedsMemory
from tripod.processes.frames import Bug
from tripod.processes.parent import Child, ChildLost

_TARGET = "tripod.images.decode:Decoder"
# What any decoder may use without asking: enough for ordinary JPEGs, which are decoded at reduced scale.
_OWN_BYTES = 32 << 20
_START_SECONDS = 60
_LARGE_IMAGE_TIME_FACTOR = 4


class _Allowance:
    """Memory for large images, granted in the order of asking."""

    def __init__(self, size_bytes: int) -> None:
        self._free_bytes = size_bytes
        self._turn = asyncio.Lock()
        self._returned = asyncio.Event()

    @asynccontextmanager
    async def hold(self, size_bytes: int) -> AsyncIterator[None]:
        async with self._turn:
            while size_bytes > self._free_bytes:
                self._returned.clear()
                await self._returned.wait()
            self._free_bytes -= size_bytes
        try:
            yield
        finally:
            self._free_bytes += size_bytes
            self._returned.set()


class DecoderPool:
    def __init__(self, size: int, limits: DecodeLimits, seconds: float) -> None:
        self.size = size
        self.restarts = 0
        self._limits = limits
        self._seconds = seconds
        self._allowance = _Allowance(limits.memory_bytes)
        # Slow, large images leave a decoder to everyone else.
        self._large = asyncio.Semaphore(max(1, size - 1))
        self._idle: list[Child] = []
        self._waiting: deque[asyncio.Future[Child]] = deque()
        self._keepers: list[asyncio.Task[None]] = []
        self._started = asyncio.Semaphore(0)

    async def start(self) -> None:
        self._keepers = [asyncio.create_task(self._keep()) for _ in range(self.size)]
        for _ in self._keepers:
            await self._started.acquire()

    async def _keep(self) -> None:
        pause_seconds = 0.0
        while True:
            child = None
            try:
                child = await Child.start(_TARGET)
                await child.call("warm", seconds=_START_SECONDS)
                pause_seconds = 0
                self._started.release()
                self._give(child)
                await asyncio.shield(child.lost)
            except (ChildLost, Bug, OSError):
                pause_seconds = min(2 * pause_seconds + 0.1, 10)
            finally:
                if child:
                    await child.close()
            self.restarts += 1
            await asyncio.sleep(pause_seconds)

    def _give(self, child: Child) -> None:
        if child.lost.done():
            return
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(child)
                return
        self._idle.append(child)

    async def _take(self) -> Child:
        while self._idle:
            if not (child := self._idle.pop()).lost.done():
                return child
        waiter: asyncio.Future[Child] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled():
                self._give(waiter.result())
            raise

    async def _take_proven(self) -> Child:
        """An image is blamed only for a decoder that was seen to work just before."""
        while True:
            child = await self._take()
            try:
                await child.send("warm", seconds=self._seconds)
            except ChildLost:
                continue
            except asyncio.CancelledError:
                self._give(child)
                raise
            return child

    async def _call(self, method: str, *arguments: object, large: bool = False) -> Any:
        reason = None
        for _ in range(2):
            child = await (self._take_proven() if reason else self._take())
            seconds = self._seconds * (_LARGE_IMAGE_TIME_FACTOR if large else 1)
            answer = child.send(method, *arguments, seconds=seconds, then=self._give)
            try:
                return await answer
            except ChildLost as error:
                reason = error
            except asyncio.CancelledError:
                if large:  # Its memory is about to be granted to another image.
                    child.kill("its request was given up")
                raise
        raise RequestError("damaged_image", f"this image stopped a decoder twice ({reason}); convert it to JPEG or PNG")

    async def decode(self, data: bytes, framing: Framing) -> bytes:
        result = await self._call("decode", data, framing, self._limits, _OWN_BYTES)
        if isinstance(result, NeedsMemory):
            async with self._large, self._allowance.hold(result.size_bytes):
                result = await self._call("decode", data, framing, self._limits, result.size_bytes, large=True)
        assert isinstance(result, bytes)
        return result

    async def to_png(self, pixels: bytes, framing: Framing) -> bytes:
        return bytes(await self._call("to_png", pixels, framing))

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
