"""Limits the size of large responses, and builds and sends them without holding up other requests."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import orjson
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tripod.errors import RequestError

MOST_PREDICTIONS = 1_000_000
MOST_SCORES = 10_000_000
# As Python objects, and again as JSON.
_BYTES_PER_PREDICTION = 200
_BYTES_PER_SCORE = 56
# An answer that holds less is built and sent in one go.
SMALL_BYTES = 1 << 20
_PIECE_BYTES = 256 << 10
_TURN_SECONDS = 0.005

ITEMS = orjson.Fragment(b"\0")
"""Stands for the items of a list in `around`. No other JSON can hold this byte."""


def held_bytes(images: int, classes: int, top_k: int) -> int:
    """Estimate the memory that a response takes.

    `top_k` is 0 for plain scores. Raises `RequestError` if the response would be over its limit.
    """
    kind, most, each = (
        ("predictions", MOST_PREDICTIONS, min(top_k, classes)) if top_k else ("scores", MOST_SCORES, classes)
    )
    if images * each > most:
        fewer = "ask for fewer classes or for the plain scores, or " if top_k else ""
        raise RequestError(
            "too_large",
            f"the answer would hold {images * each} {kind}, and the limit is {most}; {fewer}send fewer images at once",
        )
    return images * each * (_BYTES_PER_PREDICTION if top_k else _BYTES_PER_SCORE)


def around(body: object, items: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the JSON of `body` in pieces, with `items` and commas between them in place of `ITEMS`."""
    before, after = orjson.dumps(body).split(b"\0")
    yield before
    for index, item in enumerate(items):
        yield b"," + item if index else item
    yield after


async def built(parts: Iterable[bytes]) -> deque[bytes]:
    """Collect a response's parts, letting other requests run between them.

    Building them on a thread would not help, since it would hold the interpreter lock for as long.
    """
    done: deque[bytes] = deque()
    since = time.monotonic()
    for part in parts:
        done.append(part)
        if time.monotonic() - since > _TURN_SECONDS:
            await asyncio.sleep(0)
            since = time.monotonic()
    return done


class PacedResponse(Response):
    """A large response that is sent in pieces, as fast as the client reads, for at most `seconds`.

    Its request counts against the admission limits until the last piece is sent.
    """

    def __init__(
        self, parts: deque[bytes], media_type: str, seconds: float, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(None, 200, {**(headers or {}), "content-length": str(sum(map(len, parts)))}, media_type)
        self._parts, self._seconds = parts, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.timeout(self._seconds):
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                for piece in self._pieces():
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    await asyncio.sleep(0)
                await send({"type": "http.response.body"})
        except TimeoutError:
            raise ClientDisconnect from None

    def _pieces(self) -> Iterator[bytes]:
        waiting = bytearray()
        while self._parts:
            waiting += self._parts.popleft()
            while len(waiting) >= _PIECE_BYTES or (waiting and not self._parts):
                yield bytes(waiting[:_PIECE_BYTES])
                del waiting[:_PIECE_BYTES]
