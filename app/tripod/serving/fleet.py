"""All the devices of one server: opens those that are wanted, and puts models on them."""

import asyncio
import logging
from collections.abc import Collection, Sequence

from tripod.config import Settings
from tripod.errors import UserError
from tripod.serving import plan
from tripod.serving.inventory import Inventory, discover
from tripod.serving.metrics import Metrics
from tripod.serving.served import Placement, ServedModel
from tripod.serving.supervisor import Supervisor
from tripod_backends import Device, Limits, Unavailable
from tripod_backends.registry import backend_names

log = logging.getLogger(__name__)

# Warm-up timings are short and noisy, so a GPU has to lose clearly.
_SLOWER = 1.25


def usual_batch(device: Device) -> int:
    return device.default_batch or (8 if device.kind == "cpu" else 16)


class Fleet:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._routes: dict[plan.Wish, plan.Route] = {}
        self.inventory = Inventory(devices=(), absent={})
        self._listing: asyncio.Task[None] | None = None
        self.hosts: dict[str, Supervisor] = {}

    async def open(self, wishes: Collection[plan.Wish], *, list_all: bool) -> None:
        """A device that is listed may still fail to open. It then has a problem, and the plan is made again."""
        wanted = {backend for wish in wishes for backend in wish.backends()}
        self.inventory = await discover(wanted)
        # The other backends are only listed, so neither their time nor a hung driver may hold up the start.
        others = set(backend_names()) - wanted
        self._listing = asyncio.create_task(self._list(others)) if list_all else None
        while True:
            try:
                self._routes = {wish: plan.route(wish, self.inventory) for wish in wishes}
                limits = plan.limits(self._routes.values(), self._settings.memory_limit, self.inventory)
            except UserError:
                self._listing = self._listing or asyncio.create_task(self._list(others))
                if self._listing.done():
                    raise
                await self._listing  # The error names the devices that there are.
                continue
            fresh = [
                Supervisor(device, limits.get(device.id, Limits()), self._settings.batch_timeout, self._metrics)
                for device in {d.id: d for route in self._routes.values() for d in route.devices}.values()
                if device.id not in self.hosts
            ]
            self.hosts |= {host.device.id: host for host in fresh}
            if all(await asyncio.gather(*(self._opened(host) for host in fresh if not host.device.problem))):
                break
        for host in self.hosts.values():
            if host.state == "unavailable":
                log.warning("%s is unavailable: %s", host.device.id, host.reason)

    async def _list(self, backends: Collection[str]) -> None:
        others = await discover(backends, idly=True)
        self.inventory |= others

    async def _opened(self, host: Supervisor) -> bool:
        try:
            await host.open()
        except Unavailable as error:
            self.inventory = self.inventory.with_problem(host.device.id, str(error))
            host.state, host.reason = "unavailable", str(error)
            return False
        return True

    async def start(self, models: Sequence[ServedModel]) -> None:
        for model in models:
            for placement in self._place(model):
                placement.host.placements.append(placement)
        async with asyncio.TaskGroup() as group:
            for host in self.hosts.values():
                if host.state == "starting":
                    group.create_task(host.start())
        for model in models:
            await self._settle(model)
        for host in self.hosts.values():
            if host.state == "unavailable" and not host.device.problem:  # It was listed as usable, and did not open.
                host.keep_up()
            passed_over = host.placements and all(placement.state == "unused" for placement in host.placements)
            if passed_over and not self._settings.allow_model_control:
                await host.stop(host.placements[0].reason or "")

    async def add(self, model: ServedModel) -> None:
        await asyncio.gather(*(placement.host.add(placement) for placement in self._place(model)))
        await self._settle(model)

    async def remove(self, model: ServedModel) -> None:
        await asyncio.gather(*(placement.host.remove(placement) for placement in model.placements))

    def _place(self, model: ServedModel) -> list[Placement]:
        route = self._routes[model.entry.wish]
        model.placements = [
            Placement(
                model=model,
                host=self.hosts[device.id],
                fallback=device in route.fallback,
                max_batch=model.entry.max_batch or usual_batch(device),
                memo=model.prepared.model.memo,
            )
            for device in route.devices
        ]
        return model.placements

    async def _settle(self, model: ServedModel) -> None:
        """Compares the devices with each other, in their answers and, under `auto`, in their speed."""
        working = [(each, each.loaded) for each in model.placements if each.state == "ready" and each.loaded]
        if working:
            reference, expected = min(working, key=lambda pair: pair[0].host.device.id != "cpu")
            model.reference = reference.host.device.id, expected
            racing = self._routes[model.entry.wish].auto and reference.host.device.id == "cpu" and reference.fallback
            for placement, loaded in working:
                if problem := model.disagreement(placement.host.device.id, loaded):
                    placement.state, placement.reason = "failed", problem
                elif (
                    racing
                    and not placement.fallback
                    and loaded.seconds_per_image > _SLOWER * expected.seconds_per_image
                ):
                    placement.state = "unused"
                    placement.reason = (
                        f"{model.name} takes {loaded.seconds_per_image * 1000:.3g} ms an image here and "
                        f"{expected.seconds_per_image * 1000:.3g} ms on the cpu; name the device to use it all the same"
                    )
                else:
                    continue
                await placement.host.vacate(placement)
            if all(placement.state == "unused" for placement in model.placements if not placement.fallback):
                reference.fallback = False
        for placement in model.placements:
            _announce(placement, any_working=model.ready)

    async def stop(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])
        await asyncio.gather(*(host.stop() for host in self.hosts.values()))


def _announce(placement: Placement, *, any_working: bool) -> None:
    device, name, loaded = placement.host.device, placement.model.name, placement.loaded
    if placement.state == "ready" and loaded:
        role = "stands by on" if placement.fallback and placement.model.on_primary else "runs on"
        how = f"{loaded.engine}, {loaded.precision}, batches of up to {placement.max_batch}"
        log.info("%s %s %s (%s): %s%s", name, role, device.id, device.name, how, ", as fallback" * placement.fallback)
        for note in loaded.notes:
            log.info("%s on %s: %s", name, device.id, note)
    elif placement.reason and any_working:  # Otherwise the reasons are in the error that follows.
        log.warning("%s is not on %s", name, placement.trouble)
