"""The pool of decoder processes.

Under load a decoder takes several small images in one call. Every process on the way is then woken once for them all.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from tripod.errors import RequestError
from tripod.images.allowance import Allowance
from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits, NeedsMemory
from tripod.images.regions import Region, first_turn, split
from tripod.images.sampling import FirstFrame, Frame, Sampling, Source, Survey
from tripod.images.signatures import video_format_of
from tripod.processes.arena import Slot
from tripod.processes.channel import ChildLost
from tripod.processes.counters import SharedCounters
from tripod.processes.frames import bulk_argument
from tripod.processes.parent import Child, Target
from tripod.processes.restarts import Restarter

if TYPE_CHECKING:
    from tripod.images.decoder import Decoder

_DECODER: "Target[Decoder]" = Target("tripod.images.decoder:Decoder")
_CANNOT_START = (
    "an image decoder cannot start ({}); reinstall Tripod, raise the limits on processes, open files and memory, "
    "or lower --decoders"
)
# What any decoder may use without asking: enough for ordinary JPEGs, which are decoded at reduced scale.
_OWN_BYTES = 32 << 20
_START_SECONDS = 60
_LARGE_IMAGE_TIME_FACTOR = 4
_MOST_IN_GROUP = 8
_MOST_GROUPED_BYTES = 512 << 10
# The longest that an image which hangs a decoder can hold up the rest of its group.
_GROUP_SECONDS = 2
# The survey of a video reads the whole file. On a slow disk, that goes at about this rate.
_SURVEYED_BYTES_PER_SECOND = 10 << 20
# An event loop's clock is coarse, so its timers may fire this much early.
_TIMER_SLACK_SECONDS = 0.02

_T = TypeVar("_T")
_Child = Child["Decoder"]
_Image = tuple[bytes, Framing, Slot | None]
_Outcome = memoryview | FirstFrame | NeedsMemory | RequestError
"""The pixels are empty if they were written to a slot."""


@dataclass(frozen=True, slots=True)
class _Waiter:
    """A caller that waits for a decoder. If it has an `image`, it may get that image's outcome from a group instead."""

    future: asyncio.Future[_Child | _Outcome]
    image: _Image | None


class DecoderPool:
    """Owns one front's decoders. They inherit `files`, among them the arena that slots are in."""

    def __init__(
        self,
        size: int,
        limits: DecodeLimits,
        seconds: float,
        counters: SharedCounters | None = None,
        files: Sequence[int] = (),
    ) -> None:
        self._files = files
        self._lent: dict[_Child, object] = {}
        """Keeps the slots that a decoder may be writing, until it has answered or has exited."""
        self.size = size
        self._restarter = Restarter(self._run_decoder, size, _CANNOT_START)
        self._limits = limits
        self._seconds = seconds
        self._allowance = Allowance(limits.memory_bytes, counters or SharedCounters())
        # Slow, large images leave a decoder to everyone else.
        self._large = asyncio.Semaphore(max(1, size - 1))
        self._idle: list[_Child] = []
        self._waiting: deque[_Waiter] = deque()
        self._retrying: deque[asyncio.Future[_Child]] = deque()
        self._large_calls: set[asyncio.Task[Any]] = set()

    @property
    def restarts(self) -> int:
        return self._restarter.restarts

    async def start(self) -> None:
        """Starts the decoders. Raises `UserError` if one cannot start; call `stop` even then."""
        await self._restarter.start()

    async def _run_decoder(self, _: int, works: Callable[[], None]) -> None:
        child = await Child.start(_DECODER, self._files)
        try:
            async with aclosing(child):
                await child.call(lambda decoder: decoder.warm(), seconds=_START_SECONDS)
                works()
                self._give_new(child)
                await asyncio.shield(child.lost)
        finally:
            self._lent.pop(child, None)

    def _give_new(self, child: _Child) -> None:
        while self._retrying:
            if not (future := self._retrying.popleft()).done():
                future.set_result(child)
                return
        self._give(child)

    def _give(self, child: _Child) -> None:
        if child.lost.done():
            return
        self._lent.pop(child, None)
        match self._next_group():
            case []:
                self._idle.append(child)
            case [waiter]:
                waiter.future.set_result(child)
            case group:
                method = self._lent[child] = self._decoding([waiter.image for waiter in group if waiter.image])
                answer = child.call(method, seconds=min(self._seconds, _GROUP_SECONDS), then=self._give)
                answer.add_done_callback(partial(self._hand_out, group))

    def _decoding(self, images: list[_Image], granted_bytes: int = _OWN_BYTES) -> Callable[["Decoder"], list[_Outcome]]:
        """Returns the call that decodes `images`. It keeps their slots for as long as it is kept itself."""
        return lambda decoder: decoder.decode(
            [(bulk_argument(data), framing, slot.place if slot else None) for data, framing, slot in images],
            self._limits,
            granted_bytes,
        )

    def _next_group(self) -> list[_Waiter]:
        """Take the waiters for one decoder from the queue: at most that decoder's share of the backlog."""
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
        """Give a group its outcomes. Images without one go first and alone, so a lost decoder is held against none."""
        outcomes = [] if answer.exception() else answer.result()
        for waiter, outcome in zip(group, outcomes, strict=False):
            if not waiter.future.done():
                waiter.future.set_result(outcome)
        self._waiting.extendleft(_Waiter(waiter.future, None) for waiter in reversed(group[len(outcomes) :]))
        while self._waiting and self._idle:
            self._give(self._idle.pop())

    async def _turn(self, image: _Image | None) -> _Child | _Outcome:
        while self._idle:
            if not (child := self._idle.pop()).lost.done():
                return child
        future: asyncio.Future[_Child | _Outcome] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiter(future, image))
        return await self._receive(future)

    async def _receive(self, future: asyncio.Future[_T]) -> _T:
        try:
            return await future
        except asyncio.CancelledError:
            if future.done() and not future.cancelled() and isinstance(given := future.result(), Child):
                self._give(given)
            raise

    async def _take(self) -> _Child:
        child = await self._turn(None)
        assert isinstance(child, Child)
        return child

    async def _take_new(self) -> _Child:
        """Wait for a newly started decoder. What ended one old decoder may end the others, through no image's fault."""
        future: asyncio.Future[_Child] = asyncio.get_running_loop().create_future()
        self._retrying.append(future)
        return await self._receive(future)

    async def _call(
        self, child: _Child, method: Callable[["Decoder"], _T], left: asyncio.Event | None = None, more_seconds: int = 0
    ) -> _T | RequestError:
        """Call a decoder, and try again on a new one if it is lost. Returns a `RequestError` if that does not help.

        A call for a large image has more time, and outlives its client. It has `left`, which is set if the client goes.
        """
        seconds, reason, is_late = self._seconds * (_LARGE_IMAGE_TIME_FACTOR if left else 1) + more_seconds, None, False
        for _ in range(2):
            if reason and left and left.is_set():
                break
            child = await self._take_new() if reason else child
            if not child.lost.done():
                self._lent[child] = method
            started = time.monotonic()
            try:
                return await child.call(method, seconds=seconds, then=self._give)
            except ChildLost as error:
                reason, is_late = error, time.monotonic() - started > seconds - _TIMER_SLACK_SECONDS
        if left and is_late:
            remedy = "send a smaller image or smaller regions, or raise --batch-timeout"
            return RequestError("deadline_exceeded", f"decoding this image took over {seconds:g} s; {remedy}")
        return RequestError(
            "damaged_image", f"this image stopped a decoder twice ({reason}); convert it to JPEG or PNG"
        )

    async def decode(
        self, data: bytes, framing: Framing, slot: Slot | None = None, on_more_frames: Callable[[], None] | None = None
    ) -> memoryview:
        """Return an image's pixels, or nothing if they were written to the `slot`.

        Only a file's first frame is decoded, and `on_more_frames` is called if it has others.
        """
        image = data, framing, slot
        result = await self._turn(image if len(data) <= _MOST_GROUPED_BYTES else None)
        if isinstance(result, Child):
            result = _only(await self._call(result, self._decoding([image])))
        if isinstance(result, NeedsMemory):
            result = await self._decode_large(image, result.size_bytes)
        return _pixels(result, on_more_frames)

    async def regions(
        self,
        data: bytes,
        framing: Framing,
        regions: tuple[Region, ...],
        on_more_frames: Callable[[], None] | None = None,
    ) -> list[memoryview | RequestError]:
        """Return the pixels of each region of an image.

        The regions share one decoding, unless they are much work. They then take several turns at the decoders, so that
        other images are decoded in between, and so that the work ends soon after its client has left.
        """
        found: dict[Region, memoryview | RequestError] = {}
        while waiting := tuple(region for region in dict.fromkeys(regions) if region not in found):
            turn = first_turn(waiting, _OWN_BYTES)
            image: _Image = data, replace(framing, regions=turn), None
            result = _only(await self._call(await self._take(), self._decoding([image])))
            if isinstance(result, NeedsMemory):
                turn = first_turn(turn, result.size_bytes)
                result = await self._decode_large((data, replace(framing, regions=turn), None), result.size_bytes)
            found |= zip(turn, split(_pixels(result, on_more_frames), turn, framing.size_bytes), strict=True)
        return [found[region] for region in regions]

    async def part(self, data: bytes, framing: Framing, region: Region | None) -> memoryview:
        """Return the pixels of one region of an image, or of the whole image."""
        (pixels,) = await self.regions(data, framing, (region,)) if region else [await self.decode(data, framing)]
        if isinstance(pixels, RequestError):
            raise pixels
        return pixels

    async def survey(self, source: Source, sampling: Sampling, most: int | None) -> Survey | RequestError:
        """List the frames of a file that `sampling` asks for, of which there may be `most`, and check the limits."""
        is_video, more_seconds = not isinstance(source, bytes) or video_format_of(source), 0
        if not isinstance(source, bytes):
            with suppress(OSError):  # The decoder reports that.
                more_seconds = source.stat().st_size // _SURVEYED_BYTES_PER_SECOND
        return await self._with_memory(
            lambda granted: lambda decoder: decoder.survey(_sent(source), sampling, most, self._limits, granted or 0),
            _OWN_BYTES if is_video else None,
            more_seconds,
        )

    async def frames(
        self, source: Source, frames: Sequence[Frame], framing: Framing, held_bytes: int
    ) -> list[memoryview | RequestError] | RequestError:
        """Return the pixels of some of a surveyed file's frames, or one error if they stopped a decoder."""
        return await self._with_memory(
            lambda granted: (
                lambda decoder: decoder.frames(_sent(source), frames, framing, self._limits, granted or _OWN_BYTES)
            ),
            held_bytes or None,
        )

    async def _with_memory(
        self,
        method: Callable[[int | None], Callable[["Decoder"], _T | NeedsMemory]],
        granted_bytes: int | None,
        more_seconds: int = 0,
    ) -> _T | RequestError:
        """Make the call `method(granted_bytes)`, and again with more memory for as long as the decoder asks for it."""
        while True:
            if granted_bytes is None:
                result = await self._call(await self._take(), method(None))
            else:
                reserved_bytes = min(granted_bytes, self._limits.memory_bytes)
                result = await self._call_large(method(granted_bytes), reserved_bytes, more_seconds)
            if not isinstance(result, NeedsMemory):
                return result
            granted_bytes = result.size_bytes

    async def _decode_large(self, image: _Image, size_bytes: int) -> _Outcome:
        return _only(await self._call_large(self._decoding([image], size_bytes), size_bytes))

    async def _call_large(
        self, method: Callable[["Decoder"], _T], size_bytes: int, more_seconds: int = 0
    ) -> _T | RequestError:
        """Make a slow call, once `size_bytes` of memory are reserved for it.

        A call that has begun ends and keeps its memory even if its client leaves, since a new decoder costs more.
        """
        left = asyncio.Event()
        with ExitStack() as taken:
            await self._large.acquire()
            taken.callback(self._large.release)
            await self._allowance.take(size_bytes)
            taken.callback(self._allowance.give_back, size_bytes)
            child = await self._take()
            call = asyncio.create_task(self._call(child, method, left, more_seconds))
            held = taken.pop_all()
        self._large_calls.add(call)
        call.add_done_callback(self._large_calls.discard)
        call.add_done_callback(lambda _: held.close())
        try:
            return await asyncio.shield(call)
        finally:
            left.set()

    async def to_png(self, pixels: memoryview, framing: Framing, heat: list[list[float]] | None = None) -> bytes:
        png = await self._call(await self._take(), lambda decoder: decoder.to_png(bulk_argument(pixels), framing, heat))
        if isinstance(png, RequestError):
            raise RequestError(png.code, png.detail)
        return png

    async def stop(self) -> None:
        for call in (calls := [*self._large_calls]):
            call.cancel()
        await asyncio.gather(self._restarter.stop(), *calls, return_exceptions=True)


def _only(answer: list[_Outcome] | RequestError) -> _Outcome:
    """Return the outcome of a call that held one image."""
    return answer if isinstance(answer, RequestError) else answer[0]


def _sent(source: Source) -> Source:
    return bulk_argument(source) if isinstance(source, bytes) else source


def _pixels(outcome: _Outcome, on_more_frames: Callable[[], None] | None) -> memoryview:
    if isinstance(outcome, FirstFrame):
        if on_more_frames:
            on_more_frames()
        return outcome.pixels
    if isinstance(outcome, RequestError):
        raise RequestError(outcome.code, outcome.detail)  # Raising `outcome` would tie it and this frame in a cycle.
    assert not isinstance(outcome, NeedsMemory)
    return outcome
