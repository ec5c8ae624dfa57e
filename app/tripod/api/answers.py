"""Answers that may be large: their limit, and building and sending them without holding up other requests."""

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
    """The memory that an answer takes. `top_k` is 0 for plain scores. Raises if the answer would be over its limit."""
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
    """The JSON of `body`, with `items` and commas in place of `ITEMS`."""
    before, after = orjson.dumps(body).split(b"\0")
    yield before
    for index, item in enumerate(items):
        yield b"," + item if index else item
    yield after


async def built(parts: Iterable[bytes]) -> deque[bytes]:
    """Lets other requests run between the parts. A thread would not: it would hold the interpreter as long."""
    done: deque[bytes] = deque()
    since = time.monotonic()
    for part in parts:
        done.append(part)
        if time.monotonic() - since > _TURN_SECONDS:
            await asyncio.sleep(0)
            since = time.monotonic()
    return done


class PacedResponse(Response):
    """Goes out as fast as the client reads, so its request counts against the limits until then, or for `seconds`."""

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
