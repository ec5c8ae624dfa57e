"""Sends a command's images to a running Tripod, for `--server`."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tripod.client.batches import File
from tripod.config import Settings
from tripod.images.reading import read_file
from tripod.inference.methods import Results
from tripod.inference.output_options import OutputOptions
from tripod.inference.request import Unreadable
from tripod.inference.stream import Image, Images


@dataclass(frozen=True, slots=True, kw_only=True)
class Server:
    """A running Tripod to send the images to, and the model, version and devices to ask it for."""

    url: str
    model: str | None = None
    version: str | None = None
    devices: Sequence[str] = ()
    ca_file: Path | None = None


async def remote_results(
    settings: Settings, server: Server, options: OutputOptions, images: Images
) -> AsyncGenerator[tuple[dict[str, Any], Results]]:
    """Yield for each image, in order, the heading that names the model, and the image's results.

    A full queue is waited for however long it takes, and a server that has gone away for `--request-timeout`.
    """
    import httpx  # Only a command with --server pays for importing it.

    from tripod.client.endpoint import Endpoint
    from tripod.client.exchange import Exchange, Target
    from tripod.client.transports import http_options, send

    target = Target(
        endpoint=Endpoint.of(server.url, settings.key(), server.ca_file),
        model=server.model,
        version=server.version,
        retry_seconds=settings.request_timeout,
        outwaits_full_queue=True,
    )
    exchange = Exchange(target, options, ",".join(server.devices) or None)
    async with (
        httpx.AsyncClient(**http_options(target.endpoint, 2 * settings.request_timeout)) as http,
        aclosing(send(http, exchange, _files(images, settings.max_body))) as found,
    ):
        async for parts in found:
            yield exchange.heading, parts


async def _files(images: Images, max_bytes: int) -> AsyncIterator[File]:
    if isinstance(images, AsyncIterable):
        async for image in images:
            yield _file(image, max_bytes)
    else:
        for image in images:
            yield _file(image, max_bytes)


def _file(image: Image, max_bytes: int) -> File:
    if isinstance(image, Path):
        return File(read_file(image, max_bytes), image)
    return File(image.error if isinstance(image, Unreadable) else image)
