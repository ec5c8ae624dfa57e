"""The pool of decoder processes.

Under load a decoder takes several small images in one call. Every process on the way is then woken once for them all.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tripod.config import Settings
from tripod.errors import RequestError
from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits, NeedsMemory
from tripod.processes.frames import Bug, Bulk
from tripod.processes.parent import Child, ChildLost
from tripod_backends import host

_TARGET = "tripod.images.decode:Decoder"
# What any decoder may use without asking: enough for ordinary JPEGs, which are decoded at reduced scale.
_OWN_BYTES = 32 << 20
# Past this many, the server process and not decoding is the limit.
_MOST_DECODERS = 16
_START_SECONDS = 60
_LARGE_IMAGE_TIME_FACTOR = 4
_MOST_IN_GROUP = 8
_MOST_GROUPED_BYTES = 512 << 10
# The longest that an image which hangs a decoder can hold up the rest of its group.
_GROUP_SECONDS = 2

_T = TypeVar("_T")
_Image = tuple[Bulk, Framing]
_Outcome = memoryview | NeedsMemory | RequestError


@dataclass(frozen=True, slots=True)
class _Waiter:
    """Gets a decoder to itself or, if it has an `image`, perhaps that image's outcome from a group."""

    future: asyncio.Future[Child | _Outcome]
    image: _Image | None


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
        self._waiting: deque[_Waiter] = deque()
        self._retrying: deque[asyncio.Future[Child]] = deque()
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
                self._give_new(child)
                await asyncio.shield(child.lost)
            except (ChildLost, Bug, OSError):
                pause_seconds = min(2 * pause_seconds + 0.1, 10)
            finally:
                if child:
                    await child.close()
            self.restarts += 1
            await asyncio.sleep(pause_seconds)

    def _give_new(self, child: Child) -> None:
        while self._retrying:
            if not (future := self._retrying.popleft()).done():
                future.set_result(child)
                return
        self._give(child)

    def _give(self, child: Child) -> None:
        if child.lost.done():
            return
        match self._next_group():
            case []:
                self._idle.append(child)
            case [waiter]:
                waiter.future.set_result(child)
            case group:
                images, seconds = [waiter.image for waiter in group], min(self._seconds, _GROUP_SECONDS)
                answer = child.send("decode", images, self._limits, _OWN_BYTES, seconds=seconds, then=self._give)
                answer.add_done_callback(partial(self._hand_out, group))

    def _next_group(self) -> list[_Waiter]:
        """At most this decoder's share of the backlog."""
        most = min(_MOST_IN_GROUP, math.ceil(len(self._waiting) / self.size))
        group: list[_Waiter] = []
        while self._waiting and len(group) < most:
            if not (waiter := self._waiting[0]).future.done():
                if group and not (waiter.image and group[0].image):
                    break
                group.append(waiter)
            self._waiting.popleft()
        return group

    def _hand_out(self, group: list[_Waiter], answer: asyncio.Future[list[_Outcome]]) -> None:
        """Images left without an outcome go first and alone, so a decoder lost on a group is held against none."""
        outcomes = [] if answer.exception() else answer.result()
        for waiter, outcome in zip(group, outcomes, strict=False):
            if not waiter.future.done():
                waiter.future.set_result(outcome)
        self._waiting.extendleft(_Waiter(waiter.future, None) for waiter in reversed(group[len(outcomes) :]))
        while self._waiting and self._idle:
            self._give(self._idle.pop())

    async def _turn(self, image: _Image | None) -> Child | _Outcome:
        while self._idle:
            if not (child := self._idle.pop()).lost.done():
                return child
        future: asyncio.Future[Child | _Outcome] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiter(future, image))
        return await self._receive(future)

    async def _receive(self, future: asyncio.Future[_T]) -> _T:
        try:
            return await future
        except asyncio.CancelledError:
            if future.done() and not future.cancelled() and isinstance(given := future.result(), Child):
                self._give(given)
            raise

    async def _take(self) -> Child:
        child = await self._turn(None)
        assert isinstance(child, Child)
        return child

    async def _take_new(self) -> Child:
        """Whatever ended one decoder may be about to end the other old ones, so none of them can convict an image."""
        future: asyncio.Future[Child] = asyncio.get_running_loop().create_future()
        self._retrying.append(future)
        return await self._receive(future)

    async def _call(self, child: Child, method: str, *arguments: object, large: bool = False) -> Any:
        seconds, reason = self._seconds * (_LARGE_IMAGE_TIME_FACTOR if large else 1), None
        for _ in range(2):
            child = await self._take_new() if reason else child
            try:
                return await child.send(method, *arguments, seconds=seconds, then=self._give)
            except ChildLost as error:
                reason = error
            except asyncio.CancelledError:
                if large:  # Its memory is about to be granted to another image.
                    child.kill("its request was given up")
                raise
        raise RequestError("damaged_image", f"this image stopped a decoder twice ({reason}); convert it to JPEG or PNG")

    async def decode(self, data: bytes, framing: Framing) -> memoryview:
        image = Bulk(data), framing
        result = await self._turn(image if len(data) <= _MOST_GROUPED_BYTES else None)
        if isinstance(result, Child):
            (result,) = await self._call(result, "decode", [image], self._limits, _OWN_BYTES)
        if isinstance(result, NeedsMemory):
            async with self._large, self._allowance.hold(result.size_bytes):
                arguments = [image], self._limits, result.size_bytes
                (result,) = await self._call(await self._take(), "decode", *arguments, large=True)
        if isinstance(result, RequestError):
            raise RequestError(result.code, result.detail)  # Raising `result` would tie it and this frame in a cycle.
        assert isinstance(result, memoryview)
        return result

    async def to_png(self, pixels: memoryview, framing: Framing) -> bytes:
        return bytes(await self._call(await self._take(), "to_png", Bulk(pixels), framing))

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)


def pool_for(settings: Settings) -> DecoderPool:
    limits = DecodeLimits(max_pixels=settings.max_pixels, memory_bytes=settings.decode_memory)
    return DecoderPool(settings.decoders or min(host.cpu_count(), _MOST_DECODERS), limits, settings.batch_timeout)
