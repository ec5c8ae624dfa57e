"""Classifies the tiles and frames of a request's files, a turn at a time, and combines their results if asked to."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from itertools import islice
from typing import Self

from tripod.errors import RequestError
from tripod.images.geometry import Framing
from tripod.images.regions import split, upright_size
from tripod.images.sampling import SEVERAL_FRAMES, WHOLE, Frame, Source, Survey, check_count
from tripod.images.turns import TURN_BYTES, Turn, turns
from tripod.inference import traces
from tripod.inference.admission import Ticket
from tripod.inference.combining import Combination
from tripod.inference.front import Front
from tripod.inference.output_options import check_parts
from tripod.inference.request import Chunk, ImageFile, Part, PartResult, Pixels, Request, Result, Unreadable, VideoFile
from tripod.loop import together

File = ImageFile | VideoFile | Unreadable

# The pixels that one request's turns may hold at once.
_HELD_BYTES = 2 * TURN_BYTES


class Sampler:
    """Runs one request's files as its `sampling` says. Leaving its `with` block cancels the work that is under way.

    A file is surveyed first, which lists its frames and checks the limits. Its frames then go to the decoders in turns.
    However many files and frames there are, the request has at most one turn waiting, so other requests get theirs.
    """

    def __init__(self, front: Front, request: Request) -> None:
        self._front, self._request = front, request
        self._framing = replace(request.model.prepared.framing, tiles=request.sampling.tiles)
        self._of_pixels = replace(request, images=(), regions=(), sampling=WHOLE)
        self._most_turns = front.decoders.size + 1
        self._surveys = asyncio.Semaphore(front.decoders.size)
        self._turn_sizes: list[int] = []
        self._next_turn, self._turn_ended = asyncio.Lock(), asyncio.Event()
        self._tasks: set[asyncio.Task[list[PartResult] | RequestError]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()

    async def survey(self, file: File, most: int | None = None) -> Survey | RequestError:
        """List a file's wanted frames, of which there may be `most`, or return the error that is its result."""
        if isinstance(file, Unreadable):
            return file.error
        async with self._surveys:
            return await self._front.decoders.survey(_source(file), self._request.sampling, most)

    async def chunks(self, file: File, survey: Survey | RequestError) -> AsyncGenerator[Chunk]:
        """Yield the results of a file that has been surveyed. There is at least one chunk, and no chunk is empty."""
        request = self._request
        if isinstance(survey, RequestError):
            regions = () if request.sampling else request.regions
            yield Chunk.of([survey] * (len(regions) or 1), regions)
            return
        assert not isinstance(file, Unreadable)
        warnings = [SEVERAL_FRAMES] * (survey.has_more and not request.sampling.has_frames)
        async with aclosing(self._parts(_source(file), survey)) as found:
            if not request.sampling.combine:
                async for chunk in found:
                    yield chunk._replace(warnings=warnings * chunk.is_last)
                return
            combination = Combination(request.sampling.combine)
            async for chunk in found:
                for each in chunk.results:
                    combination.add(each)
        yield Chunk([combination.result(request.rank)], [*warnings, *combination.warnings])

    async def _parts(self, source: Source, survey: Survey) -> AsyncGenerator[Chunk]:
        """Yield each turn's results in order, with the next few under way. A turn that fails whole is the last."""
        planned = turns(survey, self._request.regions, self._framing.size_bytes)
        pending = deque(self._start(source, survey, planned, self._most_turns))
        try:
            while pending:
                results = await pending.popleft()
                if isinstance(results, RequestError):
                    yield Chunk([PartResult(Part(), results)])
                    return
                pending.extend(self._start(source, survey, planned, 1))
                if survey.damage and not pending:
                    results.append(PartResult(Part(), RequestError("damaged_image", survey.damage)))
                yield Chunk(results, is_last=not pending)
        finally:
            for task in pending:
                task.cancel()

    def _start(
        self, source: Source, survey: Survey, planned: Iterator[Turn], count: int
    ) -> Iterator[asyncio.Task[list[PartResult] | RequestError]]:
        for turn in islice(planned, count):
            self._tasks.add(task := asyncio.create_task(self._run(source, survey, turn)))
            task.add_done_callback(self._tasks.discard)
            yield task

    async def _run(self, source: Source, survey: Survey, turn: Turn) -> list[PartResult] | RequestError:
        """Decode and classify one turn. Returns an error if a decoder crashed or hung on it."""
        framing = replace(self._framing, regions=turn.regions)
        async with self._room_for(turn.parts * framing.size_bytes):
            started = time.monotonic()
            with traces.stage("decode"):
                decoded = await self._front.decoders.frames(source, turn.frames, framing, survey.held_bytes)
            if isinstance(decoded, RequestError):
                unread = f"frame {turn.frames[0].number} and those after it were not read: " * survey.has_more
                return RequestError(decoded.code, unread + decoded.detail)
            for _ in turn.frames:
                self._front.metrics.decode.observe((time.monotonic() - started) / len(turn.frames))
            parts = [each for pair in zip(turn.frames, decoded, strict=True) for each in self._split(*pair, framing)]
            answers = iter(await self._classify([Pixels(each) for _, each in parts if isinstance(each, memoryview)]))
        return [PartResult(part, next(answers) if isinstance(each, memoryview) else each) for part, each in parts]

    def _split(
        self, frame: Frame, pixels: memoryview | RequestError, framing: Framing
    ) -> list[tuple[Part, memoryview | RequestError]]:
        """Divide what a decoder gave for one frame among the frame's parts."""
        whole = Part(None, frame.number, frame.time) if self._request.sampling.has_frames else Part()
        if isinstance(pixels, RequestError):
            return [(whole._replace(region=region), pixels) for region in framing.regions or [None]]
        if not (framing.regions or framing.tiles):
            return [(whole, pixels)]
        regions = framing.regions_in(*upright_size(pixels))
        found = zip(regions, split(pixels, regions, framing.size_bytes), strict=True)
        return [(whole._replace(region=region), each) for region, each in found]

    async def _classify(self, images: Sequence[Pixels]) -> list[Result]:
        """Run a turn's pixels a few batches at a time, so that a slow model still meets each deadline."""
        results: list[Result] = []
        step = max(1, 2 * self._request.batch_size)
        for start in range(0, len(images), step):
            some = images[start : start + step]
            try:
                results += await self._front.classify(replace(self._of_pixels, images=some))
            except RequestError as error:
                results += [RequestError(error.code, error.detail)] * len(some)
        return results

    @asynccontextmanager
    async def _room_for(self, size_bytes: int) -> AsyncIterator[None]:
        """Wait, in order of asking, until the request may hold another turn with this many bytes of pixels."""
        sizes = self._turn_sizes
        async with self._next_turn:
            while sizes and (len(sizes) >= self._most_turns or sum(sizes) + size_bytes > _HELD_BYTES):
                self._turn_ended.clear()
                await self._turn_ended.wait()
            sizes.append(size_bytes)
        try:
            yield
        finally:
            sizes.remove(size_bytes)
            self._turn_ended.set()


def _source(file: ImageFile | VideoFile) -> Source:
    return file.data if isinstance(file, ImageFile) else file.path.absolute()


async def sample(front: Front, request: Request, ticket: Ticket, answer_bytes: Callable[[int], int]) -> list[Chunk]:
    """Return all the results of each of a client's files, within the limits and the deadline of one request.

    `answer_bytes` gives the memory that a response with so many results takes. Nothing is classified until every file
    has been surveyed, so a request that is over a limit costs little. The model must be leased.
    """
    files = [each for each in request.images if isinstance(each, ImageFile | Unreadable)]
    settings, sampling = front.settings, request.sampling
    surveys: dict[int, Survey | RequestError] = {}
    found: dict[int, Chunk] = {}
    parts = 0

    async def survey(place: int) -> None:
        nonlocal parts
        surveys[place] = each = await sampler.survey(files[place], settings.max_frames)
        parts += each.parts(len(request.regions)) if isinstance(each, Survey) else 1
        if sampling.has_frames:
            check_count(parts, settings.max_frames)

    async def collect(place: int) -> None:
        chunks = [chunk async for chunk in sampler.chunks(files[place], surveys[place])]
        found[place] = Chunk([each for chunk in chunks for each in chunk.results], chunks[-1].warnings)

    ticket.admit(0)
    with Sampler(front, request) as sampler:
        async with front.deadline("ask for fewer frames or tiles"):
            await together(*map(survey, range(len(files))))
            if not sampling.has_frames:
                check_parts(parts, settings.max_images, "tiles")
            pixel_bytes = min(parts * request.model.prepared.framing.size_bytes, _HELD_BYTES)
            ticket.hold(pixel_bytes + answer_bytes(len(files) if sampling.combine else parts))
            await together(*map(collect, range(len(files))))
    return [found[place] for place in range(len(files))]
