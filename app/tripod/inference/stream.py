"""Classifies any number of images in bounded memory, for callers in this process."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from tripod.errors import RequestError
from tripod.images.reading import is_video_file, read_file
from tripod.images.regions import Region
from tripod.inference.front import Front
from tripod.inference.heads import Head
from tripod.inference.output_options import OutputOptions
from tripod.inference.request import Chunk, ImageFile, Request, Result, Unreadable, Upload, VideoFile
from tripod.inference.sampler import Sampler
from tripod.supervisor.routes import Pin, ServedModel

T = TypeVar("T")
F = TypeVar("F", bound=Upload | VideoFile)

Image = bytes | Path | Unreadable
Images = Iterable[Image] | AsyncIterable[Image]


def read_image(image: Image, max_bytes: int) -> Upload:
    if not isinstance(image, Path):
        return ImageFile(image) if isinstance(image, bytes) else image
    data = read_file(image, max_bytes)
    return Unreadable(data) if isinstance(data, RequestError) else ImageFile(data)


def _read_unless_video(image: Image, max_bytes: int) -> Upload | VideoFile:
    return VideoFile(image) if isinstance(image, Path) and is_video_file(image) else read_image(image, max_bytes)


def in_order(images: Images, work: Callable[[Upload], Awaitable[T]], width: int, max_bytes: int) -> AsyncGenerator[T]:
    """Yield the result of `work` for each image, in order. Up to `width` run at once, or fewer if they are large."""
    return _in_order(images, read_image, work, width, max_bytes)


async def _in_order(
    images: Images, read: Callable[[Image, int], F], work: Callable[[F], Awaitable[T]], width: int, max_bytes: int
) -> AsyncGenerator[T]:
    pending: deque[tuple[asyncio.Future[T], int]] = deque()
    held_bytes = 0
    try:
        async for image in images if isinstance(images, AsyncIterable) else _each(images):
            file = read(image, max_bytes)
            size_bytes = len(file.data) if isinstance(file, ImageFile) else 0
            pending.append((asyncio.ensure_future(work(file)), size_bytes))
            held_bytes += size_bytes
            while len(pending) >= width or held_bytes > 2 * max_bytes:
                yield await pending[0][0]
                held_bytes -= pending.popleft()[1]
        while pending:
            yield await pending[0][0]
            pending.popleft()
    finally:
        for future, _ in pending:
            future.cancel()


async def _each(images: Iterable[Image]) -> AsyncIterator[Image]:
    for image in images:
        yield image


async def head_for(front: Front, model: ServedModel, options: OutputOptions) -> Head:
    """Return the head for `options`, waiting for new words with no deadline.

    Raises `RequestError` if the model cannot give what the options ask for.
    """
    if options.embed:
        model.embedders(None)
    return await front.heads.learn(model, options)


def classify_all(
    front: Front,
    model: ServedModel,
    images: Images,
    head: Head,
    pin: Pin = None,
    regions: tuple[Region, ...] = (),
) -> AsyncIterator[list[Result]]:
    """Yield a list for each image in order: the results of its regions, or its one result."""
    request = Request(model=model, images=(), output=head.output, finish=head.finish, regions=regions, pin=pin)
    return in_order(images, partial(_results, front, request), _width(front, request), front.settings.max_body)


async def chunks_of(
    front: Front, model: ServedModel, images: Images, head: Head, options: OutputOptions, pin: Pin = None
) -> AsyncGenerator[Chunk]:
    """Yield the results of each file in order, in one chunk or, for a long video, in as many as it takes."""
    request = Request(
        model=model,
        images=(),
        output=head.output,
        finish=head.finish,
        rank=head.rank,
        regions=options.regions,
        sampling=options.sampling,
        pin=pin,
    )

    async def begun(file: Upload | VideoFile) -> tuple[Chunk, AsyncGenerator[Chunk] | None]:
        """Return a file's first chunk, and the source of the others."""
        if not (options.sampling or isinstance(file, VideoFile)):
            return Chunk.of(await _results(front, request, file), options.regions), None
        chunks = sampler.chunks(file, await sampler.survey(file))
        return await anext(chunks), chunks

    files = _in_order(images, _read_unless_video, begun, _width(front, request), front.settings.max_body)
    with Sampler(front, request) as sampler:
        async with aclosing(files):
            async for first, others in files:
                yield first
                if others:
                    async for chunk in others:
                        yield chunk


async def _results(front: Front, request: Request, file: Upload) -> list[Result]:
    try:
        async with front.using(request.model):
            return await front.classify(replace(request, images=[file]))
    except RequestError as error:
        return [error] * (len(request.regions) or 1)


def _width(front: Front, request: Request) -> int:
    """Return how many files to work on at once, which keeps the devices' batches full and the decoders busy."""
    tiles = request.sampling.tiles
    parts = len(request.regions) or (tiles.number_in(2, 1) if tiles else 1)
    return 3 * request.batch_size // parts + front.decoders.size
