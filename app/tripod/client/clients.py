"""`Client` and `AsyncClient`, which ask a running server what `Classifier` computes in its own process."""

import os
import sys
from collections.abc import Coroutine, Iterable
from typing import Any, ClassVar, Generic, Self, TypeVar

import httpx

from tripod.client.endpoint import Endpoint
from tripod.client.exchange import Exchange, Target
from tripod.client.transports import http_options, read_on_thread, send, send_blocking
from tripod.inference.methods import ImageMethods, R, Results, Source
from tripod.inference.output_options import OutputOptions

Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)


class _Base(ImageMethods[R], Generic[R, Http]):
    """The constructor of both clients."""

    _http_class: ClassVar[Any]
    _most_regions = sys.maxsize  # More than the server takes at once are split over requests.

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        model: str | None = None,
        *,
        version: str | int | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout_seconds: float = 120,
        retry_seconds: float = 60,
    ) -> None:
        """Nothing is sent before the first call.

        `model` may be left out if the server has only one. `ca_file` is a PEM file of the authorities to trust, in
        place of the public ones. `timeout_seconds` is how long the server may be silent, and `retry_seconds` is how
        long a request is sent again while the server is busy or away.
        """
        endpoint = Endpoint.of(url, api_key, ca_file)
        version = None if version is None else str(version)
        self._target = Target(endpoint=endpoint, model=model, version=version, retry_seconds=retry_seconds)
        self._http: Http = self._http_class(**http_options(endpoint, timeout_seconds))


class Client(_Base[Results, httpx.Client]):
    """One model on the server at `url`, with `Classifier`'s methods and results. Threads may share it."""

    _http_class = httpx.Client

    def _ask(self, images: Iterable[Source], options: OutputOptions, device: str | None) -> Results:
        found = send_blocking(self._http, Exchange(self._target, options, device), images)
        return [part for parts in found for part in parts]

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base[Coroutine[Any, Any, Results], httpx.AsyncClient]):
    """`Client` for asyncio: `classify` and `embed` are awaited. The tasks of one event loop may share it."""

    _http_class = httpx.AsyncClient

    async def _ask(self, images: Iterable[Source], options: OutputOptions, device: str | None) -> Results:
        found = send(self._http, Exchange(self._target, options, device), read_on_thread(images))
        return [part async for parts in found for part in parts]

    async def aclose(self) -> None:
        """Close the connections."""
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
