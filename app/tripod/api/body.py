"""Reads a request's body within the limits, and notices when its client has gone."""

import asyncio
import time
import zlib
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from tripod.errors import RequestError
from tripod.inference import traces
from tripod.inference.admission import Ticket
from tripod.inference.front import Front
from tripod_backends.toolkit import size_text

T = TypeVar("T")

HAS_ARRIVED = "tripod.has_arrived"
"""A key that the connection adds to a request's scope once it has the whole body. Reading then needs no timer."""

_INFLATE_STEP_BYTES = 1 << 20
_LONG_BODY_BYTES = 1 << 20
# Most requests are answered sooner, and then need no task to watch their client.
_UNWATCHED_SECONDS = 0.1


async def read_body(request: Request, front: Front, ticket: Ticket, limit_bytes: int | None = None) -> bytes:
    settings, started = front.settings, time.monotonic()
    limit_bytes = limit_bytes or settings.max_body
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit_bytes:
        raise _too_large(limit_bytes)
    inflater = _inflater(request.headers.get("content-encoding", ""))
    chunks: list[bytes] = []
    size_bytes = wire_bytes = 0
    more = True
    while more:
        try:
            if HAS_ARRIVED in request.scope:
                message = await request.receive()
            else:
                left_seconds = started + settings.request_timeout - time.monotonic()
                async with asyncio.timeout(min(settings.upload_timeout, left_seconds)):
                    message = await request.receive()
        except TimeoutError:
            raise RequestError(
                "upload_timeout",
                f"the upload stalled or was too slow, after {wire_bytes} bytes; send it again, "
                "or raise --upload-timeout and --request-timeout",
            ) from None
        if message["type"] != "http.request":
            raise ClientDisconnect
        data, more = message.get("body", b""), message.get("more_body", False)
        wire_bytes += len(data)
        while data:
            chunk, data = _inflate(inflater, data) if inflater else (data, b"")
            size_bytes += len(chunk)
            if max(size_bytes, wire_bytes) > limit_bytes:
                raise _too_large(limit_bytes)
            ticket.hold(len(chunk))
            chunks.append(chunk)
            if data:
                await asyncio.sleep(0)
    if inflater and wire_bytes:
        chunks.append(inflater.flush())
        if not inflater.eof:
            raise RequestError("bad_request", "the compressed body is cut short; send it again")
    front.metrics.upload.observe((ended := time.monotonic()) - started)
    if trace := traces.CURRENT.get():
        trace.add(traces.Stage("upload", started, ended, {"http.request.body.size": wire_bytes}))
    return b"".join(chunks)


def _too_large(limit_bytes: int) -> RequestError:
    return RequestError(
        "too_large",
        f"the body is over the limit of {size_text(limit_bytes)} ({limit_bytes} bytes); send less, or raise --max-body",
    )


def _inflater(encoding: str) -> "zlib._Decompress | None":
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return None
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise RequestError("bad_request", f"Content-Encoding {encoding!r} is not supported; use gzip, deflate or none")
    return zlib.decompressobj(zlib.MAX_WBITS | 32)  # Takes a gzip or a zlib header.


def _inflate(inflater: "zlib._Decompress", data: bytes) -> tuple[bytes, bytes]:
    """Decompress at most one step of `data`. Returns the output, and the input that is left."""
    try:
        chunk = inflater.decompress(data, _INFLATE_STEP_BYTES)
    except zlib.error as error:
        raise RequestError(
            "bad_request", f"the body is not compressed as Content-Encoding says ({error}); fix either"
        ) from error
    if inflater.unused_data:
        raise RequestError("bad_request", "bytes follow the end of the compressed body; compress it as one stream")
    return chunk, inflater.unconsumed_tail


async def parsed(size_bytes: int, parse: Callable[[], T]) -> T:
    """Return the result of `parse`. A long body is parsed on a thread, so that the health routes keep answering."""
    return await asyncio.to_thread(parse) if size_bytes > _LONG_BODY_BYTES else parse()


class CancelOnDisconnect:
    """Cancels its block, and raises `ClientDisconnect`, if the client goes. The request's body must have been read."""

    _watching: asyncio.Handle | asyncio.Task[None]

    def __init__(self, request: Request) -> None:
        self._request, self._has_left = request, False

    async def __aenter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._cancellations = task, task.cancelling()
        self._watching = task.get_loop().call_later(_UNWATCHED_SECONDS, self._begin)

    def _begin(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._has_left = self._task.cancel()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watching.cancel()
        # If someone else has cancelled the task too, their cancellation goes on.
        if self._has_left and self._task.uncancel() <= self._cancellations and kind is asyncio.CancelledError:
            raise ClientDisconnect from None
