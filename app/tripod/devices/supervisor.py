"""Decides which models are served, and answers for that to the fronts. It sees no image."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

from tripod.config import ModelTable, Settings
from tripod.devices import catalogue, events
from tripod.devices.fleet import Fleet
from tripod.devices.fronts import Census
from tripod.devices.loader import Loader
from tripod.devices.placer import Placer
from tripod.devices.publisher import Publisher
from tripod.devices.registry import Registry, Version
from tripod.devices.routes import Routes, ServedModel, listing
from tripod.devices.text_encoder import TextEncoder
from tripod.devices.watch import Follower, report_skipped
from tripod.errors import RequestError, UserError
from tripod.loop import together
from tripod.models import pruning
from tripod.models.words import Words

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIDY_SECONDS = 0.5
_LOOK_SECONDS = 1


class Supervisor:
    """Owns the devices, the registry of models, and the tasks that change it."""

    def __init__(self, settings: Settings, entries: Sequence[catalogue.Entry] = ()) -> None:
        """With `entries`, only those are served, and unwanted devices are not even listed."""
        self._settings, self._entries = settings, entries
        self._registry = registry = Registry()
        self.fleet: Fleet = Fleet(settings, lambda: self.fronts.publish())
        self.fronts = Publisher(self.fleet, registry)
        self._placer = Placer(self.fleet, registry, self.fronts)
        self._loader = Loader(self.fleet, registry, self.fronts, self._placer)
        self._follower = Follower(settings, registry, self._loader, self._placer)
        self._text = TextEncoder()
        self._control = asyncio.Lock()
        self._started = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._waking: dict[tuple[str, str | None], asyncio.Task[None]] = {}
        self._rescan_waits = False

    @property
    def routes(self) -> Routes:
        return self.fronts.routes

    async def start(self) -> None:
        """Raises `UserError`. Call `stop` in either case."""
        settings, fleet, registry = self._settings, self.fleet, self._registry
        found = catalogue.Catalogue.of(self._entries) if self._entries else catalogue.at_start(settings)
        report_skipped(registry, found)
        for listed in found.models.values():
            registry.adopt(listed)
        selections = [version.entry.selection for version in registry.versions()]
        may_grow = not self._entries and (settings.allow_model_control or settings.watch)
        if may_grow:
            selections += [catalogue.selection_of(each, settings) for each in (ModelTable(), *settings.tables.values())]
        first: list[Version] = []
        await together(fleet.open(dict.fromkeys(selections), list_all=not self._entries), self._import_first(first))
        await self._place_first(first)
        if not may_grow and all(version.placed for version in registry.versions()):
            await self._close_unused_devices()
        self.fronts.started = True
        self.fronts.publish()
        defaults = [model.default for model in self.routes.models.values()]
        if defaults and not any(each.answers for each in defaults) and not (may_grow and settings.watch):
            self.fronts.started = False
            raise UserError(". ".join(each.reason or "" for each in defaults))
        for version in first:
            if version.placed and not (model := self._placer.view(version)).ready:
                log.error("%s", model.failure)
        await self.fronts.announce()
        self._started.set()
        self._spawn(self._keep_tidy())
        if settings.watch and not self._entries:
            self._spawn(self._keep_watching())

    async def _import_first(self, first: list[Version]) -> None:
        """Adds those that are to be loaded at the start. A source that was named must be sound."""
        eager = self._settings.load == "startup"
        for model in self._registry.models.values():
            wanted, listed = eager or model.default.entry.pinned, model.listed
            if not listed.in_folder and len(model.versions) == 1:
                await self._loader.imported(model.default)
            elif wanted:
                while not model.default.broken and not await self._loader.try_import(model.default):
                    pass  # A lower version may have become the default.
                if model.default.broken and not listed.in_folder:
                    raise UserError(model.default.failure)
            chosen = [model.default] * wanted + [model.versions[number] for number in listed.eager[1:] if eager]
            first += [each for each in dict.fromkeys(chosen) if await self._loader.try_import(each)]
        models = self._registry.models
        first.sort(key=lambda each: (not each.entry.pinned, models[each.entry.name].default is not each))

    async def _place_first(self, first: list[Version]) -> None:
        fleet, placer = self.fleet, self._placer
        assignments = [placer.assignments(each) for each in first]
        for device_id in fleet.states:
            fleet.send(device_id, events.Started([each[device_id] for each in assignments if device_id in each]))
        await fleet.until(lambda state: state.phase != "starting")
        for version in first:
            version.placed = True
        for version in [each for each in first if placer.waits_for_room(each)]:
            log.info("%s waits on disk, because memory is full; a request loads it", version.entry.title)
            await placer.retire(version)
        for version in first:
            if version.placed:
                await placer.compare(version)
                placer.offer(version)

    async def _close_unused_devices(self) -> None:
        for device_id, state in self.fleet.states.items():
            reasons = [each.reason for each in state.assignments.values() if each.phase == "unused"]
            if reasons and len(reasons) == len(state.assignments):
                await self.fleet.close([device_id], reasons[0] or "")

    def drain(self) -> None:
        self.fronts.draining = True
        self.fronts.publish()

    async def stop(self) -> None:
        self.drain()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._text.stop()
        await self.fleet.stop()

    async def census(self) -> Census:
        return await self.fronts.census()

    async def encode(self, words: Words, phrases: Sequence[str]) -> list[bytes]:
        return await asyncio.shield(self._spawn(self._text.encode(words, phrases)))

    async def available(self) -> dict[str, list[str]]:
        return {name: sorted(model.versions, key=int) for name, model in (await self._on_disk()).models.items()}

    async def imported(self) -> list[ServedModel]:
        defaults = (model.default for model in self._registry.models.values())
        return [self._placer.view(each) for each in defaults if each.deployment and not each.placed]

    async def describe(self, name: str, version: str | None) -> ServedModel:
        while not (found := self._loader.find(name, version)).deployment:
            await asyncio.shield(self._spawn(self._loader.try_import(found)))
        return self._placer.view(found)

    async def wake(self, name: str, version: str | None) -> None:
        """Any number of callers cause one load, which goes on even if they all leave."""
        if (task := self._waking.get((name, version))) is None or task.done():
            task = self._waking[name, version] = self._spawn(self._loader.wake(name, version))
            task.add_done_callback(partial(self._woken, (name, version)))
        await asyncio.shield(task)

    def _woken(self, asked: tuple[str, str | None], task: asyncio.Task[None]) -> None:
        if self._waking.get(asked) is task:
            del self._waking[asked]

    async def load(self, name: str, version: str | None) -> ServedModel:
        """A client gives a name only. It is looked up among what the operator served, and never used as a path."""
        self._check_control()
        return await asyncio.shield(self._spawn(self._load(name, version)))

    async def _load(self, name: str, version: str | None) -> ServedModel:
        async with self._control:
            found = await self._on_disk()
            if (listed := found.models.get(name)) is None:
                why = found.skipped.get(name) or f"it has: {listing([*found.models])}"
                raise RequestError("model_not_found", f"the served folder has no {name!r}; {why}")
            if version and version not in listed.versions:
                numbers = listing(sorted(listed.versions, key=int))
                raise RequestError("model_not_found", f"{name} has no version {version[:40]!r}; it has: {numbers}")
            number = version or listed.default
            try:
                new = await self._loader.make_default(listed, number, reload=True)
            except UserError as error:
                old = self.routes.models.get(name)
                kept = ". The old model is still serving" if old and old.default.answers else ""
                raise RequestError("load_failed", f"{error}{kept}") from error
            self._registry.unloaded.discard(name)
            await self.fronts.announce()
            return self._placer.view(new)

    async def unload(self, name: str) -> None:
        self._check_control()
        await asyncio.shield(self._spawn(self._unload(name)))

    async def _unload(self, name: str) -> None:
        async with self._control, self._placer.turn:
            name = self.routes.model(name).default.name
            self._registry.unloaded.add(name)
            await self._placer.retire(*self._registry.models.pop(name).versions.values())

    def rescan(self) -> None:
        """Begins to bring the models into line with their folders, once the server has started."""
        if not self._rescan_waits:
            self._rescan_waits = True
            self._spawn(self._rescan())

    async def _rescan(self) -> None:
        await self._started.wait()
        async with self._control:
            self._rescan_waits = False
            log.info("Rescanning the models' folders")
            await self._follower.look(at_once=True)
            await self.fronts.announce()
            answering = sum(model.default.answers for model in self.routes.models.values())
            log.info("Rescanned: %d of %d models can answer", answering, len(self.routes.models))

    async def _keep_watching(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            async with self._control:
                await asyncio.wait([self._spawn(self._follower.look(at_once=False))])
                self.fronts.publish()

    async def _keep_tidy(self) -> None:
        has_changed = True  # Loading adds optimised copies to the cache.
        while True:
            for version in self._registry.versions():
                if version.deployment and not version.placed and not version.loads:
                    has_changed |= version.deployment.prepared.lease.release()
            if has_changed:
                await asyncio.to_thread(pruning.keep_within, self._settings.cache_limit)
            moves = self.fronts.moves.total()
            await asyncio.sleep(_TIDY_SECONDS)
            if not self._placer.turn.locked():
                async with self._placer.turn:
                    await asyncio.wait([self._spawn(self._placer.tidy(self._settings.idle_unload))])
            has_changed = moves != self.fronts.moves.total()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, RequestError):
            log.error("Tripod has a bug; please report it with this log", exc_info=error)

    def _check_control(self) -> None:
        if not self._settings.allow_model_control:
            raise RequestError("forbidden", "model control is off; start the server with --allow-model-control")
        if not self.routes.started:
            self.routes.model(None)

    async def _on_disk(self) -> catalogue.Catalogue:
        try:
            return await asyncio.to_thread(catalogue.scan, self._settings)
        except UserError as error:
            raise RequestError("load_failed", str(error)) from error
