"""The one loop that starts a child process again whenever it ends. It keeps decoders, fronts and workers running."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from tripod.errors import UserError
from tripod.loop import BackgroundTasks
from tripod.processes.channel import ChildLost
from tripod.processes.frames import Bug

log = logging.getLogger(__name__)

_START_ATTEMPTS = 3
_LONGEST_PAUSE_SECONDS = 10

Life = Callable[[int, Callable[[], None]], Awaitable[None]]
"""Runs the child with an index from its start to its end, and calls the given function once that child works."""


async def _back_off(failed_starts: int) -> None:
    await asyncio.sleep(min(0.1 * (2 ** min(failed_starts, 8) - 1), _LONGEST_PAUSE_SECONDS))


class Restarter:
    """Keeps `count` children running. Before each start it awaits `pause`, with the number of failed starts in a row.

    `cannot_start` is the operator's message for a failed start, with `{}` where the cause belongs.
    """

    def __init__(
        self, life: Life, count: int = 1, cannot_start: str = "{}", pause: Callable[[int], Awaitable[None]] = _back_off
    ) -> None:
        self._life, self._count, self._cannot_start, self._pause = life, count, cannot_start, pause
        self._loops = BackgroundTasks()
        self.restarts = 0
        self.is_draining = False
        """While this is set, a child that ends is not replaced."""

    def launch(self) -> list[asyncio.Future[str | None]]:
        """Starts the children. Each future gets None once its child works, or the reason why that child cannot."""
        started: list[asyncio.Future[str | None]] = [asyncio.Future() for _ in range(self._count)]
        for index, each in enumerate(started):
            self._loops.spawn(self._keep(index, each))
        return started

    async def start(self) -> None:
        """Starts the children, and waits until all work. Raises `UserError` if one cannot; call `stop` even then."""
        for started in self.launch():
            if reason := await started:
                raise UserError(reason)

    async def _keep(self, index: int, started: asyncio.Future[str | None]) -> None:
        failed_starts = 0

        def works() -> None:
            if not started.done():
                started.set_result(None)

        while True:
            await self._pause(failed_starts)
            if self.is_draining:
                return
            try:
                await self._life(index, works)
                failed_starts = 0
            except (UserError, ChildLost, Bug, OSError) as error:
                failed_starts += 1
                reason = str(error) if isinstance(error, UserError) else self._cannot_start.format(error)
                if started.done():
                    log.warning("%s", reason)
                elif isinstance(error, UserError) or failed_starts >= _START_ATTEMPTS:
                    started.set_result(reason)
                    return
            self.restarts += 1

    async def stop(self) -> None:
        """Cancels each child's life, and waits until it has cleaned up."""
        await self._loops.cancel()
