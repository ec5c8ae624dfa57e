"""Sends the routes to every front, and collects the fronts' metrics and their use of each model."""

import asyncio
from collections import Counter
from dataclasses import replace

from tripod.supervisor.devices.fleet import Fleet
from tripod.supervisor.fronts import DeviceSummary, FrontHandle, MetricsSnapshot, ServerSnapshot
from tripod.supervisor.routes import Routes


class Publisher:
    """Owns the list of fronts, and the routes that they were last given."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._fronts: list[FrontHandle] = []
        self._of_dead_fronts = MetricsSnapshot()
        self._fronts_replaced = 0
        self.routes = Routes()
        self.moves: Counter[tuple[str, str, str]] = Counter()
        """How often each model and version has been loaded, and evicted."""

    def join(self, front: FrontHandle) -> None:
        self._fronts.append(front)
        for number in self.routes.workers:
            self._connect(front, number)
        front.publish(self.routes)

    def leave(self, front: FrontHandle, last: MetricsSnapshot) -> None:
        """Forget a front that has ended. Its `last` metrics are kept, so that no counter falls."""
        self._fronts.remove(front)
        self._of_dead_fronts += replace(last, waiting={})
        self._fronts_replaced += 1

    def publish(self, routes: Routes) -> None:
        if routes != self.routes:
            fresh, self.routes = routes.workers - self.routes.workers, routes
            for front in self._fronts:
                for number in fresh:
                    self._connect(front, number)
                front.publish(routes)

    async def catch_up(self, retired: str | None = None) -> None:
        """Wait until every front has the latest routes, and no request for the `retired` key."""
        await asyncio.gather(*(front.catch_up(retired) for front in self._fronts))

    async def used_at(self) -> dict[str, float]:
        """Return when each model last had a request, by key. A silent front is waited for, since it may be busy."""
        latest: dict[str, float] = {}
        for times in await asyncio.gather(*(front.used_at() for front in self._fronts)):
            latest |= {key: max(at, latest.get(key, at)) for key, at in times.items()}
        return latest

    async def server_snapshot(self) -> ServerSnapshot:
        earlier = self._of_dead_fronts
        metrics_snapshot = sum(await asyncio.gather(*(front.metrics_snapshot() for front in self._fronts)), earlier)
        states = self._fleet.states
        return ServerSnapshot(
            devices=[
                DeviceSummary(
                    device=s.device, phase=s.phase, reason=s.reason, pid=s.pid, restarts=s.restarts, status=s.status
                )
                for s in states.values()
            ],
            others=[device for device in self._fleet.inventory.devices if device.id not in states],
            metrics_snapshot=metrics_snapshot,
            fronts_replaced=self._fronts_replaced,
            moves=dict(self.moves),
        )

    def _connect(self, front: FrontHandle, number: int) -> None:
        worker = self._fleet.workers()[number]
        try:
            front.attach(number, worker.connect(front.arena_file))
        except OSError as error:
            worker.kill(f"it could not be connected to a front ({error}); raise the limit on open files")
