"""The leases that a front's requests have on models, and the requests that wait for a model to be loaded."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tripod.errors import RequestError
from tripod.supervisor.fronts import SupervisorHandle
from tripod.supervisor.models.eviction import BUSY
from tripod.supervisor.routes import Routes, ServedModel

Asked = tuple[str, str | None]
"""A model's name, and a version or None for the default."""


class Lease:
    """Keeps a loaded model in memory for the length of an `async with` block. Neither end of the block waits."""

    def __init__(self, model: ServedModel, take: Callable[[str], None], release: Callable[[str], None]) -> None:
        self._model, self._take, self._release = model, take, release

    async def __aenter__(self) -> ServedModel:
        self._take(self._model.key)
        return self._model

    async def __aexit__(self, *_: object) -> None:
        self._release(self._model.key)


class Leases:
    """Counts the requests that use each model. A model is unloaded only when no front has a lease on it.

    A waiting request gets its lease in the same step in which the routes show its model. So an eviction has to wait
    for that request, and every load gets work done.
    """

    def __init__(self, supervisor: SupervisorHandle) -> None:
        self._supervisor = supervisor
        self._routes = Routes()
        self._users: Counter[str] = Counter()
        self._used_at: dict[str, float] = {}
        self._released = asyncio.Event()
        self._waiters: dict[asyncio.Future[ServedModel], Asked] = {}
        self._loads: dict[Asked, asyncio.Task[RequestError | None]] = {}

    def publish(self, routes: Routes) -> None:
        self._routes = routes
        self._used_at = {key: at for key, at in self._used_at.items() if key in routes.by_key}
        for waiter, asked in self._waiters.items():
            with suppress(RequestError):  # `wait` raises it, once the supervisor has answered.
                if not waiter.done() and (key := routes.version(*asked).key):
                    self.take(key)
                    waiter.set_result(routes.by_key[key])

    def take(self, key: str) -> None:
        self._users[key] += 1

    def release(self, key: str) -> bool:
        """Release one lease on a model. Returns True if none is left."""
        self._users[key] -= 1
        if self._users[key]:
            return False
        del self._users[key]
        self._used_at[key] = time.monotonic()
        self._released.set()
        return True

    async def until_free(self, key: str | None) -> None:
        while key in self._users:
            self._released.clear()
            await self._released.wait()

    def used_at(self) -> dict[str, float]:
        return self._used_at | dict.fromkeys(self._users, BUSY)

    async def wait(self, asked: Asked) -> ServedModel:
        """Have a model loaded on demand, and take a lease on it. The caller must release that lease."""
        waiter: asyncio.Future[ServedModel] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = asked
        try:
            while not waiter.done():
                self._routes.version(*asked)
                load = self._loads.get(asked) or asyncio.create_task(self._load(asked))
                self._loads[asked] = load
                either: list[asyncio.Future[Any]] = [waiter, load]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not waiter.done() and (error := load.result()):
                    raise RequestError(error.code, error.detail)
        except BaseException:
            if waiter.done():
                self.release(waiter.result().key)
            raise
        finally:
            del self._waiters[waiter]
        return waiter.result()

    async def _load(self, asked: Asked) -> RequestError | None:
        try:
            await self._supervisor.load_on_demand(*asked)
        except RequestError as error:
            return error
        finally:
            del self._loads[asked]
        return None

    def stop(self) -> None:
        for load in self._loads.values():
            load.cancel()
