"""Runs a front and the supervisor in one process, for the commands and `Classifier`, which need no HTTP."""

import os
import weakref
from collections.abc import Sequence

from tripod.config import Settings
from tripod.inference.front import Front, FrontContext
from tripod.loop import together
from tripod.processes import arena
from tripod.supervisor.catalogue import Entry
from tripod.supervisor.supervisor import Supervisor


def only_front(settings: Settings, supervisor: Supervisor) -> Front:
    front = Front(settings, supervisor, FrontContext(arena_file=arena.create()))
    if front.arena_file is not None:
        weakref.finalize(front, os.close, front.arena_file)
    supervisor.fronts.join(front)
    return front


class Service:
    """Starts and stops a supervisor and one front together. As a context manager, it gives the front."""

    def __init__(self, settings: Settings, entries: Sequence[Entry] = ()) -> None:
        """With `entries`, only those models are served, and devices that they do not want are not even listed."""
        self.supervisor = Supervisor(settings, entries)
        self.front = only_front(settings, self.supervisor)

    async def __aenter__(self) -> Front:
        try:
            await self.start()
        except BaseException:
            await self.stop()
            raise
        return self.front

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Start the supervisor and the front. Raises `UserError` if either fails; call `stop` even then."""
        await together(self.supervisor.start(), self.front.start())

    async def stop(self) -> None:
        await self.supervisor.stop()
        await self.front.stop()
