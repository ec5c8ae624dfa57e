"""One device's worker process: opens it, loads its models, watches it, and replaces it."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Literal

from tripod.processes.frames import Bug
from tripod.processes.parent import ChildLost
from tripod.serving.dispatcher import Dispatcher
from tripod.serving.loading import Loader
from tripod.serving.messages import Status
from tripod.serving.metrics import Metrics
from tripod.serving.served import Placement
from tripod.serving.worker import TARGET
from tripod.serving.worker_client import WorkerClient
from tripod_backends import BackendError, Device, DeviceLost, Limits, Unavailable

log = logging.getLogger(__name__)

State = Literal["starting", "ready", "recovering", "failed", "unavailable", "unused"]

_OPEN_SECONDS = 180
_WATCH_SECONDS = 1
_IDLE_SECONDS = 3
_LEAST_FROZEN_SECONDS = 3
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 30
# After this many restarts in a row that do not reach ready, requests stop waiting. The restarts go on.
_ATTEMPTS = 3


class Supervisor:
    def __init__(self, device: Device, limits: Limits, batch_seconds: float, metrics: Metrics) -> None:
        self.device = device
        self.limits = limits
        self.batch_seconds = batch_seconds
        self.metrics = metrics
        self.state: State = "unavailable" if device.problem else "starting"
        self.reason = device.problem
        self.child: WorkerClient | None = None
        self.status: Status | None = None
        self.placements: list[Placement] = []
        self.restarts = 0
        self.failures = 0
        """Workers lost since the last batch that succeeded; sets the pause before the next."""
        self.dispatcher = Dispatcher(self)
        self._lock = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None
        self._watchdog: asyncio.Task[None] | None = None

    async def open(self) -> WorkerClient:
        """Raises `Unavailable`."""
        if self.child:
            await self.child.close()
        try:
            child = self.child = await WorkerClient.start(TARGET)
            self._watchdog = asyncio.create_task(child.kill_if_frozen(max(self.batch_seconds, _LEAST_FROZEN_SECONDS)))
            await child.open(self.device, self.limits, seconds=_OPEN_SECONDS)
        except (BackendError, ChildLost, Bug, OSError) as error:
            if self.child:
                await self.child.close()
            failed = f"its worker failed ({error}); run tripod doctor"
            if isinstance(error, OSError):
                failed = f"no process could be started ({error}); raise the limits on open files and processes"
            raise Unavailable(str(error) if isinstance(error, BackendError) else failed) from error
        child.lost.add_done_callback(lambda lost: self.lose(child, lost.result()))
        return child

    async def start(self) -> None:
        """Loads the first models into the open worker. A model that kills it is left out, and the others load again."""
        assert self.child is not None
        child = self.child
        try:
            while child.lost.done() or not await self._fill(child):
                self.restarts += 1
                child = await self.open()
        except Unavailable as error:
            self._become("failed", str(error))
        else:
            self._become("ready", None)
        self.keep_up()

    def keep_up(self) -> None:
        """From now on the worker is watched, and replaced until one works."""
        self._watcher = asyncio.create_task(self._watch())

    async def add(self, placement: Placement) -> None:
        """Loads one more model, while the others go on answering."""
        async with self._lock:
            self.placements.append(placement)  # A device that is down loads it when it comes back.
            if self.state == "ready" and self.child:
                with suppress(ChildLost):
                    await Loader(self, self.child).load(placement, placement.max_batch)
                    await self._read_status(self.child)
        # If the worker was lost, whether the model loads is known once the next has tried.
        while placement.state != "failed" and self.state == "recovering":
            await asyncio.sleep(0.05)

    async def remove(self, placement: Placement) -> None:
        async with self._lock:
            self.placements.remove(placement)
        await self.vacate(placement)

    async def vacate(self, placement: Placement) -> None:
        """Gives the memory back, once no batch is running."""
        async with self._lock:
            while self.dispatcher.busy(placement):
                await asyncio.sleep(0.01)
            if self.child:
                with suppress(ChildLost):
                    await Loader(self, self.child).unload(placement)
                    await self._read_status(self.child)

    def lose(self, child: WorkerClient, reason: str) -> None:
        child.kill(reason)
        if child is self.child and self.state == "ready":
            reason = f"its worker was lost: {child.lost.result()}"
            log.warning("%s is recovering, because %s", self.device.id, reason)
            self._become("recovering", reason)

    def _become(self, state: State, reason: str | None) -> None:
        self.state, self.reason = state, reason
        for placement in self.placements:
            placement.model.stir()

    async def _fill(self, child: WorkerClient) -> bool:
        try:
            await Loader(self, child).fill()
            await self._read_status(child)
        except ChildLost as error:
            self.reason = f"its worker was lost while loading: {error}"
        return not child.lost.done()

    async def _read_status(self, child: WorkerClient) -> None:
        # A sensor that fails or hangs says nothing about whether the device computes.
        with suppress(BackendError, Bug, TimeoutError):
            async with asyncio.timeout(_WATCH_SECONDS):
                self.status = await child.status()

    async def _watch(self) -> None:
        while True:
            if self.state != "ready":
                await self._recover()
            assert self.child is not None
            child = self.child
            await asyncio.wait([child.lost], timeout=_WATCH_SECONDS)
            self.dispatcher.restore_batches()
            try:
                await self._read_status(child)
                await self._probe_if_idle(child)
            except (ChildLost, DeviceLost) as error:
                self.lose(child, str(error))

    async def _probe_if_idle(self, child: WorkerClient) -> None:
        idle_seconds = time.monotonic() - self.dispatcher.last_success
        ready = [placement for placement in self.placements if placement.ready and placement.loaded]
        if ready and idle_seconds >= _IDLE_SECONDS and not self.dispatcher.busy():
            cheapest = min(ready, key=lambda placement: placement.loaded.seconds_per_image if placement.loaded else 0)
            await self.dispatcher.probe(child, cheapest)
            self.failures = 0

    async def _recover(self) -> None:
        attempts = 0
        while True:
            await asyncio.sleep(min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2 ** min(self.failures, 16)))
            # A device that has never opened has no worker to replace, and requests do not wait for it.
            is_new, last_reason = self.state == "unavailable", self.reason
            self.failures += 1
            self.restarts += not is_new
            attempts += 1
            async with self._lock:
                try:
                    if await self._fill(await self.open()):
                        log.info("%s is ready%s", self.device.id, "" if is_new else " again")
                        self._become("ready", None)
                        return
                except Unavailable as error:
                    self.reason = str(error)
            if not is_new or self.reason != last_reason:
                log.warning(
                    "%s %s: %s", self.device.id, "is unavailable" if is_new else "did not come back", self.reason
                )
            self._become("failed" if attempts >= _ATTEMPTS and not is_new else self.state, self.reason)

    async def stop(self, reason: str = "the server is stopping") -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        self._become("unused", reason)
        self.status = None
        if self.child:
            await self.child.close()
        if self._watchdog:
            await asyncio.wait([self._watchdog])
