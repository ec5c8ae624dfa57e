"""Puts models on devices, and publishes to the fronts what is where. It sees no image."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace

from tripod.config import ModelTable, Settings
from tripod.devices import catalogue, events, plan
from tripod.devices.comparison import compare
from tripod.devices.fleet import Fleet
from tripod.devices.fronts import Census, DeviceSummary, FrontHandle, Tally
from tripod.devices.routes import Placement, Routes, ServedModel, placement
from tripod.devices.state import Assignment, Deployment
from tripod.errors import RequestError, UserError
from tripod.loop import together

log = logging.getLogger(__name__)


class Supervisor:
    """Owns the list of served models and the list of fronts."""

    def __init__(self, settings: Settings, entries: Sequence[catalogue.Entry] = ()) -> None:
        """With `entries`, only those are served, and unwanted devices are not even listed."""
        self._settings, self._entries = settings, entries
        self.fleet = Fleet(settings, self._publish)
        self.routes = Routes()
        self._started = self._draining = False
        self._served: dict[str, Deployment] = {}
        self._retiring: list[Deployment] = []
        self._generations = itertools.count()
        self._control = asyncio.Lock()
        self._fronts: list[FrontHandle] = []
        self._of_dead_fronts = Tally()
        self._fronts_replaced = 0

    async def start(self) -> None:
        """Raises `UserError`. Call `stop` in either case."""
        settings, fleet = self._settings, self.fleet
        entries = self._entries or list(catalogue.entries(settings).values())
        selections = [entry.selection for entry in entries]
        if settings.allow_model_control:
            selections += [catalogue.selection_of(each, settings) for each in (ModelTable(), *settings.tables.values())]
        deployments: list[Deployment] = []

        async def prepare_all() -> None:
            for entry in entries:
                deployments.append(await self._prepare(entry))

        await together(fleet.open(dict.fromkeys(selections), list_all=not self._entries), prepare_all())
        assignments = [self._assignments(each) for each in deployments]
        for device_id in fleet.states:
            fleet.send(device_id, events.Started([each[device_id] for each in assignments if device_id in each]))
        self._served = {each.entry.name: each for each in deployments}
        await fleet.until(lambda state: state.phase != "starting")
        models = [await self._compare(each) for each in deployments]
        for device_id, state in fleet.states.items():
            reasons = [each.reason for each in state.assignments.values() if each.phase == "unused"]
            if reasons and len(reasons) == len(state.assignments) and not settings.allow_model_control:
                await fleet.close([device_id], reasons[0] or "")
        failures = [model.failure for model in models if not model.ready]
        if models and len(failures) == len(models):
            raise UserError(". ".join(failures))
        for text in failures:
            log.error("%s", text)
        self._started = True
        await self._announce()

    def drain(self) -> None:
        self._draining = True
        self._publish()

    async def stop(self) -> None:
        self.drain()
        await self.fleet.stop()

    def join(self, front: FrontHandle) -> None:
        self._fronts.append(front)
        for number in self.routes.workers:
            self._connect(front, number)
        front.publish(self.routes)

    def leave(self, front: FrontHandle, last: Tally) -> None:
        """What it had counted is kept, so that no counter falls."""
        self._fronts.remove(front)
        self._of_dead_fronts += replace(last, waiting={})
        self._fronts_replaced += 1

    async def census(self) -> Census:
        earlier = self._of_dead_fronts
        tally = sum(await asyncio.gather(*(front.tally() for front in self._fronts)), earlier)
        states = self.fleet.states
        return Census(
            devices=[
                DeviceSummary(
                    device=s.device, phase=s.phase, reason=s.reason, pid=s.pid, restarts=s.restarts, status=s.status
                )
                for s in states.values()
            ],
            others=[device for device in self.fleet.inventory.devices if device.id not in states],
            tally=tally,
            fronts_replaced=self._fronts_replaced,
        )

    async def available(self) -> list[str]:
        return list(self._on_disk())

    async def load(self, name: str) -> ServedModel:
        """A client gives a name only. It is looked up among what the operator served, and never used as a path."""
        self._check_control()
        async with self._control:
            entries = self._on_disk()
            if name not in entries:
                raise RequestError(
                    "model_not_found", f"the served folder has no {name!r}; it has: {', '.join(entries)}"
                )
            old = self._served.get(name)
            kept = ". The old model is still serving" if old else ""
            try:
                new = await self._prepare(entries[name])
            except UserError as error:
                raise RequestError("load_failed", f"{error}{kept}") from error
            for device_id, assignment in self._assignments(new).items():
                self.fleet.send(device_id, events.Assigned(assignment))
            model = await self._compare(new)
            if not model.ready or (old and self._view(old).on_primary and not model.on_primary):
                await self._withdraw(new)
                raise RequestError("load_failed", model.failure + kept)
            self._served[name] = new
            await (self._retire(old) if old else self._announce())
            return self._view(new)

    async def unload(self, name: str) -> None:
        self._check_control()
        async with self._control:
            await self._retire(self._served.pop(self.routes.model(name).name))

    def _check_control(self) -> None:
        if not self._settings.allow_model_control:
            raise RequestError("forbidden", "model control is off; start the server with --allow-model-control")
        if not self._started:
            self.routes.model(None)

    def _on_disk(self) -> dict[str, catalogue.Entry]:
        try:
            return catalogue.entries(self._settings)
        except UserError as error:
            raise RequestError("load_failed", str(error)) from error

    async def _prepare(self, entry: catalogue.Entry) -> Deployment:
        prepared = await entry.prepare()
        for note in prepared.notes:
            log.warning("%s: %s", entry.name, note)
        return Deployment(key=f"{entry.name}#{next(self._generations)}", entry=entry, prepared=prepared)

    def _choice(self, deployment: Deployment) -> plan.Choice:
        return self.fleet.choices[deployment.entry.selection]

    def _assignments(self, deployment: Deployment) -> dict[str, Assignment]:
        choice = self._choice(deployment)
        return {
            device.id: Assignment(
                deployment=deployment,
                fallback=device in choice.fallback,
                max_batch=deployment.entry.max_batch or plan.usual_batch(device),
                memo=deployment.prepared.model.memo,
            )
            for device in choice.devices
        }

    async def _compare(self, deployment: Deployment) -> ServedModel:
        """Once each of its devices has tried to load it."""
        key, choice, fleet = deployment.key, self._choice(deployment), self.fleet
        await fleet.until(lambda state: not state.is_working_on(key))
        assignments = {device.id: fleet.states[device.id].assignments[key] for device in choice.devices}
        for device_id, verdict in compare(assignments, auto=choice.auto).items():
            fleet.send(device_id, verdict)
        await fleet.until(lambda state: not state.is_working_on(key))
        model = self._view(deployment)
        for each in model.placements:
            _log_placement(model, each)
        return model

    async def _retire(self, deployment: Deployment) -> None:
        self._retiring.append(deployment)
        await self._announce(deployment.key)
        self._retiring.remove(deployment)
        await self._withdraw(deployment)

    async def _withdraw(self, deployment: Deployment) -> None:
        for device in self._choice(deployment).devices:
            self.fleet.send(device.id, events.Withdrawn(deployment.key))
        await self.fleet.until(lambda state: not state.is_working_on(deployment.key))

    def _view(self, deployment: Deployment) -> ServedModel:
        key, entry, devices = deployment.key, deployment.entry, self._choice(deployment).devices
        placements = tuple(placement(self.fleet.states[device.id], key) for device in devices)
        return ServedModel(key=key, name=entry.name, entry=entry, prepared=deployment.prepared, placements=placements)

    async def _announce(self, retired: str | None = None) -> None:
        """Returns once every front has the news."""
        self._publish()
        await asyncio.gather(*(front.catch_up(retired) for front in self._fronts))

    def _publish(self) -> None:
        # Fronts are sent each model's labels with every change, so they hear nothing of the loads at the start.
        shown = [*self._served.values(), *self._retiring] if self._started else []
        by_key = {each.key: self._view(each) for each in shown}
        routes = Routes(
            started=self._started,
            draining=self._draining,
            models={name: by_key[each.key] for name, each in self._served.items() if each.key in by_key},
            by_key=by_key,
            workers=frozenset(self.fleet.workers()),
        )
        if routes != self.routes:
            fresh, self.routes = routes.workers - self.routes.workers, routes
            for front in self._fronts:
                for number in fresh:
                    self._connect(front, number)
                front.publish(routes)

    def _connect(self, front: FrontHandle, number: int) -> None:
        worker = self.fleet.workers()[number]
        try:
            front.attach(number, worker.connect(front.arena_file))
        except OSError as error:
            worker.kill(f"it could not be connected to a front ({error}); raise the limit on open files")


def _log_placement(model: ServedModel, each: Placement) -> None:
    device, name, loaded = each.device, model.name, each.loaded
    if each.phase == "ready" and loaded:
        role = "stands by on" if each.fallback and model.on_primary else "runs on"
        how = f"{loaded.engine}, {loaded.precision}, batches of up to {each.max_batch}"
        log.info("%s %s %s (%s): %s%s", name, role, device.id, device.name, how, ", as fallback" * each.fallback)
        for note in loaded.notes:
            log.info("%s on %s: %s", name, device.id, note)
    elif each.reason and model.ready:  # Otherwise the reasons are in the error that follows.
        log.warning("%s is not on %s", name, each.trouble)
