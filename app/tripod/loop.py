"""The event loop that the commands run on, and ways to run several coroutines on it."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from tripod.errors import RequestError

log = logging.getLogger(__name__)

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T]) -> T:
    try:
        import uvloop
    except ImportError:  # It does not exist for Windows.
        return asyncio.run(work)
    return uvloop.run(work)


async def together(*steps: Coroutine[Any, Any, None]) -> None:
    """Runs coroutines at the same time. The first failure cancels the rest, and is raised without a group."""
    try:
        async with asyncio.TaskGroup() as group:
            for step in steps:
                group.create_task(step)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class BackgroundTasks:
    """Keeps tasks alive that nobody may be waiting for. A task's failure is logged as a bug, unless it is a refusal."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, RequestError):
            log.error("Tripod has a bug; please report it with this log", exc_info=error)

    async def cancel(self) -> None:
        """Cancels every task, and waits until each has cleaned up."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
