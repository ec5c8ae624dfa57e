"""Classifies any number of images in bounded memory, for callers in this process."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import TypeVar

from tripod.errors import RequestError
from tripod.images.reading import read_file
from tripod.images.regions import Region
from tripod.inference.front import Front
from tripod.inference.heads import Head
from tripod.inference.output_options import OutputOptions
from tripod.inference.request import ImageFile, Request, Result, Unreadable, Upload
from tripod.supervisor.routes import Pin, ServedModel

T = TypeVar("T")

Image = bytes | Path | Unreadable
Images = Iterable[Image] | AsyncIterable[Image]


def read_image(image: Image, max_bytes: int) -> Upload:
    if not isinstance(image, Path):
        return ImageFile(image) if isinstance(image, bytes) else image
    data = read_file(image, max_bytes)
    return Unreadable(data) if isinstance(data, RequestError) else ImageFile(data)


async def in_order(
    images: Images, work: Callable[[Upload], Awaitable[T]], width: int, max_bytes: int
) -> AsyncIterator[T]:
    """Yield the result of `work` for each image, in order. Up to `width` run at once, or fewer if they are large."""
    pending: deque[tuple[asyncio.Future[T], int]] = deque()
    held_bytes = 0
    try:
        async for image in images if isinstance(images, AsyncIterable) else _each(images):
            file = read_image(image, max_bytes)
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

    async def one(file: Upload) -> list[Result]:
        request = Request(model=model, images=[file], output=head.output, finish=head.finish, regions=regions, pin=pin)
        try:
            with front.using(model):
                return await front.classify(request)
        except RequestError as error:
            return [error] * (len(regions) or 1)

    placements = [each for each in model.placements if each.device.id in pin] if pin else model.answering
    width = 3 * sum(each.max_batch for each in placements) // (len(regions) or 1)
    return in_order(images, one, width + front.decoders.size, front.settings.max_body)
