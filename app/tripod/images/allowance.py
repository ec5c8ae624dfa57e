"""Shares the memory for decoding large images among all of a server's fronts."""

import asyncio
import time

from tripod.processes.counters import Column, SharedCounters

_ASK_AGAIN_SECONDS = 0.005


class Allowance:
    """Grants memory from a total of `size_bytes`, in the order of asking."""

    def __init__(self, size_bytes: int, counters: SharedCounters) -> None:
        self._size_bytes, self._counters = size_bytes, counters
        self._turn = asyncio.Lock()

    async def take(self, size_bytes: int) -> None:
        asked_at = time.monotonic_ns()
        async with self._turn:
            self._counters.own[Column.DECODE_WAITING_SINCE] = asked_at
            try:
                while not self._try(size_bytes, asked_at):
                    await asyncio.sleep(_ASK_AGAIN_SECONDS)
            finally:
                self._counters.own[Column.DECODE_WAITING_SINCE] = 0

    def _try(self, size_bytes: int, asked_at: int) -> bool:
        if any(0 < since < asked_at for since in self._counters.columns[Column.DECODE_WAITING_SINCE]):
            return False
        self._counters.own[Column.DECODE_BYTES] += size_bytes
        if not (fits := self._counters.total(Column.DECODE_BYTES) <= self._size_bytes):
            self.give_back(size_bytes)
        return fits

    def give_back(self, size_bytes: int) -> None:
        self._counters.own[Column.DECODE_BYTES] -= size_bytes
