"""The event loop that the commands run on."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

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
