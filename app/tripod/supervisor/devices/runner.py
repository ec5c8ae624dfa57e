"""Carries out one device's commands, and reports what came of them as events. It decides nothing."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import aclosing, suppress

from tripod.loop import BackgroundTasks
from tripod.processes.channel import ChildLost
from tripod.processes.frames import Bug
from tripod.processes.restarts import Restarter
from tripod.supervisor.devices import events
from tripod.supervisor.devices.state import DeviceState
from tripod.worker.client import WORKER, WorkerClient
from tripod.worker.messages import Broken
from tripod_backends import BackendError, DeviceLost, LoadState, OutOfMemory, RestartRequired

log = logging.getLogger(__name__)

_OPEN_SECONDS = 180
_TICK_SECONDS = 1
_LEAST_FROZEN_SECONDS = 3

_numbers = itertools.count()


class Runner:
    """Owns one device's worker process. Nothing more is reported of a worker once it has been lost."""

    def __init__(self, state: DeviceState, report: Callable[[events.Event], None]) -> None:
        self._device, self._limits = state.device, state.limits
        self._frozen_seconds = max(state.batch_seconds, _LEAST_FROZEN_SECONDS)
        self._report = report
        self._restarter: Restarter | None = None
        self._pauses: asyncio.Queue[float] = asyncio.Queue()
        self._closing: asyncio.Task[None] | None = None
        self._tasks = BackgroundTasks()
        self._checking: asyncio.Task[None] | None = None
        self._memo: LoadState | None = None
        self.worker: WorkerClient | None = None

    def execute(self, command: events.Command) -> None:
        worker = self.worker
        match command:
            case events.Log(level, text):
                log.log(level, "%s", text)
            case events.Open(after_seconds):
                self.worker = None
                if worker:
                    worker.kill("it is being replaced")
                self._pauses.put_nowait(after_seconds)
                if not self._restarter:
                    self._restarter = Restarter(self._run_worker, pause=self._wait_for_open)
                    self._restarter.launch()
            case events.Close() if self._restarter:
                self._closing = asyncio.create_task(self._restarter.stop())
            case events.Load() if worker:
                self._tasks.spawn(self._load(worker, command))
            case events.Unload() if worker:
                self._tasks.spawn(self._unload(worker, command))
            case events.Check() if worker and (not self._checking or self._checking.done()):
                self._checking = self._tasks.spawn(self._check(worker, command))

    async def closed(self) -> None:
        """After `Close`, waits for the worker process to end."""
        if self._closing:
            await asyncio.wait([self._closing])

    async def _wait_for_open(self, _: int) -> None:
        """Holds the restart loop until `decide` asks for a new worker, and then for the pause that it chose."""
        await asyncio.sleep(await self._pauses.get())

    async def _run_worker(self, _: int, works: Callable[[], None]) -> None:
        try:
            async with aclosing(await WorkerClient.start(WORKER)) as worker:
                self._tasks.spawn(worker.kill_if_frozen(self._frozen_seconds))
                await worker.open(self._device, self._limits, seconds=_OPEN_SECONDS)
                works()
                self.worker, self._memo = worker, None
                self._tasks.spawn(self._listen(worker))
                self._tasks.spawn(self._tick(worker))
                self._report(events.Opened(next(_numbers), worker.pid))
                reason = await asyncio.shield(worker.lost)
                if worker is self.worker:
                    self._report(events.Lost(reason, self._memo))
        except (BackendError, ChildLost, Bug, OSError) as error:
            self._report(events.NotOpened(_why_not_opened(error)))
        finally:
            await self._tasks.cancel()

    def _tell(self, worker: WorkerClient, event: events.Event) -> None:
        if not worker.lost.done():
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
