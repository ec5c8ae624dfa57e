"""Which models this front's requests are using, and the requests that wait for one to be loaded."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from tripod.devices.fronts import SupervisorHandle
from tripod.devices.room import BUSY
from tripod.devices.routes import Routes, ServedModel
from tripod.errors import RequestError

Asked = tuple[str, str | None]
"""A model's name, and a version or None for the default."""


class Holds:
    """A model is unloaded only when nothing holds it.

    Those who wait get their hold in the same step in which the routes show the model. So whatever evicts it next has
    to wait for them, and every load gets work done.
    """

    def __init__(self, supervisor: SupervisorHandle) -> None:
        self._supervisor = supervisor
        self._routes = Routes()
        self._users: Counter[str] = Counter()
        self._used_at: dict[str, float] = {}
        self._released = asyncio.Event()
        self._waiters: dict[asyncio.Future[ServedModel], Asked] = {}
        self._waking: dict[Asked, asyncio.Task[RequestError | None]] = {}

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
        """Whether that was the last hold on it."""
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
        """For a model that is not in the routes. The caller must release it."""
        waiter: asyncio.Future[ServedModel] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = asked
        try:
            while not waiter.done():
                self._routes.version(*asked)
                waking = self._waking.get(asked) or asyncio.create_task(self._wake(asked))
                self._waking[asked] = waking
                either: list[asyncio.Future[Any]] = [waiter, waking]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not waiter.done() and (error := waking.result()):
                    raise RequestError(error.code, error.detail)
        except BaseException:
            if waiter.done():
                self.release(waiter.result().key)
            raise
        finally:
            del self._waiters[waiter]
        return waiter.result()

    async def _wake(self, asked: Asked) -> RequestError | None:
        try:
            await self._supervisor.wake(*asked)
        except RequestError as error:
            return error
        finally:
            del self._waking[asked]
        return None

    def stop(self) -> None:
        for waking in self._waking.values():
            waking.cancel()
