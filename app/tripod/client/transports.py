"""The I/O of the clients: two loops that send an `Exchange`'s batches, several at once, and keep their order."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import httpx

from tripod.client.batches import File, batched, size_of
from tripod.client.endpoint import Endpoint
from tripod.client.exchange import REQUESTS_AT_ONCE, Exchange, Reply, Steps
from tripod.errors import UserError
from tripod.inference.methods import Results, Source

_CONNECT_SECONDS = 10


def http_options(endpoint: Endpoint, timeout_seconds: float) -> dict[str, Any]:
    """Return the arguments for either of httpx's clients."""
    return {
        "verify": endpoint.tls or True,
        "timeout": httpx.Timeout(timeout_seconds, connect=min(timeout_seconds, _CONNECT_SECONDS)),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64),
    }


def send_blocking(http: httpx.Client, exchange: Exchange, images: Iterable[Source]) -> list[Results]:
    """Return each image's results, in order. The requests are sent from threads."""
    found: list[Results] = []
    pending: deque[tuple[Future[list[Results]], int]] = deque()
    pool, ended = ThreadPoolExecutor(REQUESTS_AT_ONCE, "tripod-client"), threading.Event()
    try:
        for batch in batched(map(File.read, images), exchange.limits):
            context = contextvars.copy_context()  # It holds the caller's trace.
            pending.append((pool.submit(context.run, _run, http, exchange.results(batch), ended), size_of(batch)))
            while exchange.is_full([size for _, size in pending]):
                found += pending.popleft()[0].result()
        for future, _ in pending:
            found += future.result()
        return found
    finally:
        ended.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _run(http: httpx.Client, steps: Steps[list[Results]], ended: threading.Event) -> list[Results]:
    reply: Reply | None = None
    while not ended.is_set():
        try:
            step, reply = steps.send(reply), None
            if isinstance(step, httpx.Request):
                _check_open(http)
                reply = http.send(step)
            else:
                ended.wait(step)
        except httpx.RequestError as error:
            reply = error
        except StopIteration as stop:
            return list(stop.value)
    return []  # The caller has failed or was interrupted, and reads nothing more.


async def read_on_thread(images: Iterable[Source]) -> AsyncIterator[File]:
    """Yield the files without blocking the event loop, which reading them and encoding pixels would do."""
    files = map(File.read, images)
    while file := await asyncio.to_thread(lambda: next(files, None)):
        yield file


async def send(http: httpx.AsyncClient, exchange: Exchange, files: AsyncIterable[File]) -> AsyncGenerator[Results]:
    """Yield each file's results, in order, in bounded memory."""
    pending: deque[tuple[asyncio.Task[list[Results]], int]] = deque()
    batch: list[File] = []
    try:
        async for file in files:
            if not exchange.limits.has_room(batch, file):
                pending.append((asyncio.create_task(_run_async(http, exchange.results(batch))), size_of(batch)))
                batch = []
            batch.append(file)
            while exchange.is_full([size for _, size in pending]):
                for results in await pending.popleft()[0]:
                    yield results
        pending.append((asyncio.create_task(_run_async(http, exchange.results(batch))), size_of(batch)))
        while pending:
            for results in await pending.popleft()[0]:
                yield results
    finally:
        for task, _ in pending:
            task.cancel()
        await asyncio.gather(*(task for task, _ in pending), return_exceptions=True)


async def _run_async(http: httpx.AsyncClient, steps: Steps[list[Results]]) -> list[Results]:
    reply: Reply | None = None
    while True:
        try:
            step, reply = steps.send(reply), None
            if isinstance(step, httpx.Request):
                _check_open(http)
                reply = await http.send(step)
            else:
                await asyncio.sleep(step)
        except httpx.RequestError as error:
            reply = error
        except StopIteration as stop:
            return list(stop.value)


def _check_open(http: httpx.Client | httpx.AsyncClient) -> None:
    if http.is_closed:
        raise UserError("this client is closed; make a new one")
