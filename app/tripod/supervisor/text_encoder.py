"""Turns the phrases of zero-shot classes into vectors for all the fronts, and encodes each phrase only once."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cachetools import LRUCache

from tripod.errors import RequestError
from tripod.models.words import Words
from tripod.processes.channel import ChildLost
from tripod.processes.frames import Bug
from tripod.processes.parent import OnDemandChild, Target

if TYPE_CHECKING:
    from tripod.models.text_tower import TextTower

MOST_CACHED = 8192
_TOWER: "Target[TextTower]" = Target("tripod.models.text_tower:TextTower")
_CALL_SECONDS = 300


class TextEncoder:
    """Caches the vectors of phrases. A child process, which ends when it is idle, encodes the phrases that are new."""

    def __init__(self) -> None:
        self._vectors: LRUCache[tuple[str, str], bytes] = LRUCache(MOST_CACHED)
        self._turn = asyncio.Lock()
        self._child = OnDemandChild(_TOWER)
        self.stop = self._child.stop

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
        try:
            return await self._child.call(
                lambda tower: tower.encode(words.folder, words.identity, phrases), seconds=_CALL_SECONDS
            )
        except (ChildLost, Bug, OSError) as error:
            detail = f"the text side failed ({error}); check the host's free memory and try again"
            raise RequestError("inference_failed", detail) from error
