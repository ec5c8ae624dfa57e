"""Loads a device's models into one worker, within one memory budget."""

import logging
import time
from typing import TYPE_CHECKING

from tripod.processes.frames import Bug
from tripod.processes.parent import ChildLost
from tripod.serving.served import Placement
from tripod.serving.worker_client import WorkerClient
from tripod_backends import BackendError, DeviceLost, OutOfMemory, Unavailable
from tripod_backends.memo import LoadAgain

if TYPE_CHECKING:
    from tripod.serving.supervisor import Supervisor

log = logging.getLogger(__name__)

_FIRST_LOAD_SECONDS = 1800
_LEAST_RELOAD_SECONDS = 60
# No model is blamed at once, since someone else may have ended the worker; still less one that has worked here.
_CRASHES = 3
_FIRST_LOAD_CRASHES = 2


class Loader:
    """Its methods raise only `ChildLost`, and `fill` also `Unavailable`."""

    def __init__(self, host: "Supervisor", child: WorkerClient) -> None:
        self._host = host
        self._child = child

    async def fill(self) -> None:
        """Every model fits at batch 1 before any grows. That costs extra loads, so only if memory proves short."""
        # What once worked and failed later gets another chance with each new worker, unless it killed workers.
        proven = [each for each in self._host.placements if each.loaded and each.state != "unused"]
        for placement in proven:
            if placement.crashes < _CRASHES or all(other.crashes >= _CRASHES for other in proven):
                placement.state = "loading"
        placements = [each for each in self._host.placements if each.state in ("loading", "ready")]
        wanted = [each.loaded.max_batch if each.loaded else each.max_batch for each in placements]
        fitted = [await self.load(placement, size) for placement, size in zip(placements, wanted, strict=True)]
        if not all(fitted) and len(placements) > 1:
            for placement in placements:
                await self.unload(placement)
            for placement in placements:
                await self.load(placement, 1)
            for placement, size in zip(placements, wanted, strict=True):
                if placement.state == "ready" and size > 1:
                    await self.unload(placement)
                    if not await self.load(placement, size):
                        await self.load(placement, 1)
        if proven and not any(placement.state == "ready" for placement in placements):
            raise Unavailable(proven[0].reason)

    async def load(self, placement: Placement, max_batch: int) -> bool:
        """False if the memory was not enough."""
        model, started = placement.model, time.monotonic()
        seconds = max(_LEAST_RELOAD_SECONDS, 5 * placement.load_seconds) if placement.loaded else _FIRST_LOAD_SECONDS
        order = placement.order(max_batch, self._host.batch_seconds)
        try:
            loaded = await self._child.load(model.key, order, seconds=seconds)
        except LoadAgain as error:
            log.warning("%s: %s", self._host.device.id, error)
            placement.memo = error.memo
            self._host.lose(self._child, str(error))
            raise ChildLost(str(error)) from error
        except (ChildLost, DeviceLost) as error:
            placement.crashes += 1
            if placement.crashes >= (_CRASHES if placement.loaded else _FIRST_LOAD_CRASHES):
                reason = (
                    f"{model.name} stopped its worker while loading ({error}); export it again, or use another device"
                )
                placement.state, placement.reason = "failed", reason
            self._host.lose(self._child, str(error))
            raise ChildLost(str(error)) from error
        except (BackendError, Bug) as error:
            placement.state, placement.reason = "failed", str(error)
            return not isinstance(error, OutOfMemory)
        if problem := model.disagreement(self._host.device.id, loaded):
            placement.state, placement.reason = "failed", problem
            await self.unload(placement)
            return True
        placement.state, placement.reason, placement.crashes = "ready", None, 0
        placement.loaded, placement.max_batch, placement.memo = loaded, loaded.max_batch, loaded.memo
        placement.load_seconds = max(placement.load_seconds, time.monotonic() - started)
        return True

    async def unload(self, placement: Placement) -> None:
        try:
            await self._child.unload(placement.model.key, seconds=_LEAST_RELOAD_SECONDS)
        except (BackendError, Bug) as error:
            self._host.lose(self._child, f"unloading {placement.model.name} failed: {error}")
            raise ChildLost(str(error)) from error
