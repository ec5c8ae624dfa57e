"""Sends a command's images to a running Tripod, for `--server`."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx

from tripod.client.batches import File
from tripod.client.endpoint import Endpoint
from tripod.client.exchange import Exchange, Target
from tripod.client.transports import http_options, send
from tripod.config import Settings
from tripod.errors import RequestError, UserError
from tripod.images.reading import read_file
from tripod.inference.methods import Results
from tripod.inference.output_options import OutputOptions
from tripod.inference.request import Unreadable, Upload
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


log = logging.getLogger(__name__)

CONNECTIONS = 32
_IMAGE_ERRORS = ("empty_image", "too_large", "not_an_image", "damaged_image", "inference_failed", "deadline_exceeded")


class Remote:
    """Sends images to one server, over a pool of connections.

    An image is sent again for as long as the server's queue is full, and for up to `seconds` if the server has no
    device or cannot be reached.
    """

    def __init__(
        self, url: str, key: str | None, query: dict[str, Any], options: OutputOptions, seconds: float
    ) -> None:
        self._base = (url if "://" in url else f"http://{url}").rstrip("/")
        if not self._base.startswith(("http://", "https://")):
            raise UserError(f"--server is {url}; give a URL such as http://127.0.0.1:8000")
        query = {**query, "top_k": options.top_k, "min_score": options.min_score}
        self._query = {k: v for k, v in query.items() if v is not None} | {"region": [*map(str, options.regions)]}
        self._options, self._seconds = options, seconds
        self._client = httpx.AsyncClient(
            headers={"X-API-Key": key.encode()} if key else {},  # type: ignore[arg-type]
            timeout=2 * seconds,
            limits=httpx.Limits(max_connections=CONNECTIONS, max_keepalive_connections=CONNECTIONS),
        )
        # Those that were refused try again one at a time, and no new one overtakes them.
        self._retrying = asyncio.Lock()
        self._said: set[str] = set()
        self.heading: dict[str, Any] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def classify(self, file: Upload) -> list[dict[str, Any]] | RequestError:
        """Return one image's results, or its error. Raises `UserError` if the whole job must stop."""
        if isinstance(file, Unreadable):
            return file.error
        body: dict[str, Any] = {"code": "queue_full"} if self._retrying.locked() else await self._post(file.data)
        if body.get("code") in ("queue_full", "no_device", "lost"):
            async with self._retrying:
                body = await self._persist(file.data)
        code, detail = body.get("code"), str(body.get("detail"))
        if "results" in body:
            heading: dict[str, Any] = {key: body[key] for key in ("model", "version", "warnings") if key in body}
            first = self.heading = self.heading or heading
            if "version" in first:  # The server's default may change during the run.
                self._query["version"] = first["version"]
            if first.get("version") != heading.get("version"):
                raise UserError(
                    f"{self._base} changed from version {first.get('version')} of {first['model']} to "
                    f"{heading.get('version')} during the run; run it again"
                )
            for warning in body.get("warnings", ()):
                self._say(warning)
            return list(body["results"])
        if code in _IMAGE_ERRORS or (code == "bad_request" and detail.startswith("the region ")):
            return RequestError(code, detail)
        raise UserError(detail if code == "lost" else f"{self._base} refused: {detail}")

    async def _persist(self, data: bytes) -> dict[str, Any]:
        """Send an image again, with growing pauses, until the server answers it or the time is up."""
        deadline, pause = time.monotonic() + self._seconds, 0.1
        while (body := await self._post(data)).get("code") in ("queue_full", "no_device", "lost"):
            if body["code"] == "queue_full":
                self._say(f"{self._base} is busy, so this waits for its turns")
                deadline = time.monotonic() + self._seconds
            elif time.monotonic() > deadline:
                break
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, 2)
        return body

    async def _post(self, data: bytes) -> dict[str, Any]:
        """Send one image, and return the response's body.

        A broken connection gives the code `lost`. A server that refuses a large upload early can cause one.
        """
        classes = list(self._options.classes)  # They may be too many for a URL.
        body: dict[str, Any] = (
            {"files": {"image": data}, "data": {"classes": classes}} if classes else {"content": data}
        )
        try:
            return dict((await self._client.post(f"{self._base}/v1/classify", params=self._query, **body)).json())
        except (httpx.TransportError, httpx.InvalidURL) as error:
            detail = f"cannot reach {self._base} ({str(error) or type(error).__name__}); "
            detail += "check the URL, and that tripod serve is running"
            was_there = self.heading or isinstance(error, httpx.ReadError | httpx.WriteError)
            if not was_there:
                raise UserError(detail) from error
            return {"code": "lost", "detail": detail}
        except (ValueError, TypeError, httpx.DecodingError) as error:
            raise UserError(f"{self._base} did not answer as Tripod does; check the URL") from error

    def _say(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)
