"""Turns phrases into vectors for all the fronts, each phrase once."""

import asyncio
from collections.abc import Sequence

from cachetools import LRUCache

from tripod.errors import RequestError
from tripod.models.words import Words
from tripod.processes.frames import Bug
from tripod.processes.parent import Child, ChildLost

MOST_CACHED = 8192
_IDLE_SECONDS = 300
_CALL_SECONDS = 300


class TextEncoder:
    """Owns the text side's process, which is started by the first new phrase and ends when none has come for long."""

    def __init__(self) -> None:
        self._vectors: LRUCache[tuple[str, str], bytes] = LRUCache(MOST_CACHED)
        self._turn = asyncio.Lock()
        self._child: Child | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def encode(self, words: Words, phrases: Sequence[str]) -> list[bytes]:
        found = self._known(words, phrases)
        if len(found) < len(set(phrases)):
            async with self._turn:
                found |= self._known(words, phrases)
                if new := [each for each in dict.fromkeys(phrases) if each not in found]:
                    for phrase, vector in zip(new, await self._compute(words, new), strict=True):
                        found[phrase] = self._vectors[words.identity, phrase] = vector
        return [found[each] for each in phrases]

    def _known(self, words: Words, phrases: Sequence[str]) -> dict[str, bytes]:
        return {each: vector for each in phrases if (vector := self._vectors.get((words.identity, each)))}

    async def _compute(self, words: Words, phrases: list[str]) -> list[bytes]:
        if self._idle:
            self._idle.cancel()
        try:
            if not self._child or self._child.lost.done():
                self._child = await Child.start("tripod.models.text_tower:TextTower")
            vectors: list[bytes] = await self._child.call(
                "encode", words.folder, words.identity, phrases, lane="main", seconds=_CALL_SECONDS
            )
        except (ChildLost, Bug, OSError) as error:
            detail = f"the text side failed ({error}); check the host's free memory and try again"
            raise RequestError("inference_failed", detail) from error
        finally:
            if self._child:
                self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._child.kill, "it was idle")
        return vectors

    async def stop(self) -> None:
        if self._child:
            await self._child.close()
