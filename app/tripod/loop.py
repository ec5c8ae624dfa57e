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
