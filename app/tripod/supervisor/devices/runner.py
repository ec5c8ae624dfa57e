"""Carries out one device's commands, and reports what came of them as events. It decides nothing."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from tripod.processes.frames import Bug
from tripod.processes.parent import ChildLost
from tripod.supervisor.devices import events
from tripod.supervisor.devices.state import DeviceState
from tripod.worker.client import TARGET, WorkerClient
from tripod.worker.messages import Broken
from tripod_backends import BackendError, DeviceLost, LoadState, OutOfMemory, RestartRequired

log = logging.getLogger(__name__)

_OPEN_SECONDS = 180
_TICK_SECONDS = 1
_LEAST_FROZEN_SECONDS = 3

_numbers = itertools.count()


class Runner:
    """Owns the device's worker process. Nothing is reported of a worker after its `Lost`."""

    def __init__(self, state: DeviceState, report: Callable[[events.Event], None]) -> None:
        self._device, self._limits = state.device, state.limits
        self._frozen_seconds = max(state.batch_seconds, _LEAST_FROZEN_SECONDS)
        self._report = report
        self._tasks: set[asyncio.Task[None]] = set()
        self._checking: asyncio.Task[None] | None = None
        self._memo: LoadState | None = None
        self.worker: WorkerClient | None = None

    def execute(self, command: events.Command) -> None:
        worker = self.worker
        match command:
            case events.Log(level, text):
                log.log(level, "%s", text)
            case events.Open() | events.Close():
                earlier = [*self._tasks]
                for task in earlier:
                    task.cancel()
                self._spawn(self._replace(earlier, command))
            case events.Load() if worker:
                self._spawn(self._load(worker, command))
            case events.Unload() if worker:
                self._spawn(self._unload(worker, command))
            case events.Check() if worker and (not self._checking or self._checking.done()):
                self._checking = self._spawn(self._check(worker, command))

    async def closed(self) -> None:
        """After `Close`, waits for the process to end."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _replace(self, earlier: list[asyncio.Task[None]], command: events.Open | events.Close) -> None:
        if earlier:
            await asyncio.wait(earlier)
        if self.worker:
            await self.worker.close()
            self.worker = None
        if isinstance(command, events.Open):
            await asyncio.sleep(command.after_seconds)
            await self._open()

    async def _open(self) -> None:
        try:
            worker = self.worker = await WorkerClient.start(TARGET)
            self._spawn(worker.kill_if_frozen(self._frozen_seconds))
            await worker.open(self._device, self._limits, seconds=_OPEN_SECONDS)
        except (BackendError, ChildLost, Bug, OSError) as error:
            if self.worker:
                await self.worker.close()
            self._report(events.NotOpened(_why_not_opened(error)))
            return
        self._memo = None
        self._spawn(self._listen(worker))
        self._spawn(self._tick(worker))
        self._report(events.Opened(next(_numbers), worker.pid))
        reason = await asyncio.shield(worker.lost)
        self._report(events.Lost(reason, self._memo))

    def _tell(self, worker: WorkerClient, event: events.Event) -> None:
        if worker is self.worker and not worker.lost.done():
            self._report(event)

    async def _listen(self, worker: WorkerClient) -> None:
        with suppress(ChildLost):
            while not isinstance(notice := await worker.notice(), Broken):
                self._tell(worker, notice)
            worker.kill(notice.reason)

    async def _tick(self, worker: WorkerClient) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._tell(worker, events.Tick())
            await self._read_status(worker)

    async def _read_status(self, worker: WorkerClient) -> None:
        # A sensor that fails or hangs says nothing about whether the device computes.
        with suppress(BackendError, Bug, TimeoutError, ChildLost):
            async with asyncio.timeout(_TICK_SECONDS):
                status = await worker.status()
            self._tell(worker, status)

    async def _load(self, worker: WorkerClient, command: events.Load) -> None:
        started = time.monotonic()
        result: events.Event
        try:
            loaded = await worker.load(command.key, command.load_request, seconds=command.seconds)
            result = events.LoadDone(loaded, time.monotonic() - started)
        except (ChildLost, DeviceLost) as error:
            self._memo = error.memo if isinstance(error, RestartRequired) else None
            worker.kill(str(error))
            return
        except (BackendError, Bug) as error:
            short_bytes = error.shortfall_bytes if isinstance(error, OutOfMemory) else None
            result = events.LoadRefused(reason=str(error), short_bytes=short_bytes)
        await self._read_status(worker)
        self._tell(worker, result)

    async def _unload(self, worker: WorkerClient, command: events.Unload) -> None:
        try:
            await worker.unload(command.key, seconds=command.seconds)
        except (BackendError, Bug, ChildLost) as error:
            worker.kill(f"unloading a model failed: {error}")
        await self._read_status(worker)
        self._tell(worker, events.UnloadDone())

    async def _check(self, worker: WorkerClient, command: events.Check) -> None:
        try:
            await worker.check(command.key, seconds=command.seconds)
        except (BackendError, Bug, ChildLost) as error:
            worker.kill(str(error))


def _why_not_opened(error: Exception) -> str:
    if isinstance(error, BackendError):
        return str(error)
    if isinstance(error, OSError):
        return f"no process could be started ({error}); raise the limits on open files and processes"
    return f"its worker failed ({error}); run tripod doctor"
