"""Classifies any number of images in bounded memory, for callers in this process."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import TypeVar

from tripod.errors import RequestError
from tripod.serving.jobs import Pin
from tripod.serving.served import ServedModel
from tripod.serving.service import Result, Service
from tripod_backends.budget import size_text

T = TypeVar("T")

Image = bytes | Path


def read_image(image: Image, max_bytes: int) -> bytes | RequestError:
    if isinstance(image, bytes):
        return image
    try:
        with image.open("rb") as file:
            # Asking for the limit itself would allocate that much for every file.
            data = file.read(min(max_bytes + 1, image.stat().st_size or max_bytes + 1))
    except (OSError, ValueError) as error:
        return RequestError("bad_request", f"cannot read the file: {getattr(error, 'strerror', error)}; check its path")
    if len(data) > max_bytes:
        return RequestError("too_large", f"the file is over {size_text(max_bytes)}; shrink it, or raise --max-body")
    return data or RequestError("empty_image", "the file is empty; copy it again")


async def in_order(
    images: Iterable[Image], work: Callable[[bytes | RequestError], Awaitable[T]], width: int, max_bytes: int
) -> AsyncIterator[T]:
    """Keeps `width` images under way, or fewer if they are large."""
    pending: deque[tuple[asyncio.Future[T], int]] = deque()
    held_bytes = 0
    try:
        for image in images:
            data = read_image(image, max_bytes)
            size_bytes = len(data) if isinstance(data, bytes) else 0
            pending.append((asyncio.ensure_future(work(data)), size_bytes))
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


def classify_all(
    service: Service, model: ServedModel, images: Iterable[Image], top_k: int, pin: Pin = None
) -> AsyncIterator[Result]:
    async def one(data: bytes | RequestError) -> Result:
        try:
            return (await service.classify(model, [data], top_k, pin))[0]
        except RequestError as error:
            return error

    width = 3 * sum(each.max_batch for each in model.placements if each.ready and each.accepts(pin))
    return in_order(images, one, width + service.decoders.size, service.settings.max_body)
