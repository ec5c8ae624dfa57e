"""The supervisor, which decides where models run and answers the fronts' questions about them. It sees no image."""

import asyncio
import logging
from collections.abc import Sequence

from tripod.config import ModelTable, Settings
from tripod.errors import RequestError, UserError
from tripod.loop import BackgroundTasks, together
from tripod.models import pruning
from tripod.models.words import Words
from tripod.supervisor import catalogue
from tripod.supervisor.devices.fleet import Fleet
from tripod.supervisor.fronts import ServerSnapshot
from tripod.supervisor.models.events import Change, Imported, Started, Wanted
from tripod.supervisor.models.runner import ModelRunner
from tripod.supervisor.models.state import State, Version
from tripod.supervisor.publisher import Publisher
from tripod.supervisor.routes import Routes, ServedModel, UnknownModel, listing
from tripod.supervisor.text_encoder import TextEncoder
from tripod.supervisor.watch import FolderWatcher, report_skipped

log = logging.getLogger(__name__)

_TIDY_SECONDS = 0.5
_LOOK_SECONDS = 1


class Supervisor:
    """Owns the devices and the models, and turns what the fronts and the operator ask for into their events."""

    def __init__(self, settings: Settings, entries: Sequence[catalogue.Entry] = ()) -> None:
        """With `entries`, the supervisor serves only those models, and does not list devices that they do not want."""
        self._settings, self._entries = settings, entries
        self._tasks = BackgroundTasks()
        self.fleet: Fleet = Fleet(settings, lambda: self._models.send("devices_changed"))
        self.fronts = Publisher(self.fleet)
        self._models = ModelRunner(State(idle_seconds=settings.idle_unload), self.fleet, self.fronts, self._tasks)
        self._watcher = FolderWatcher(settings, self._models)
        self._text = TextEncoder()
        # Scans of the folders take turns, so that an older scan never undoes a newer one. No load holds this.
        self._scanning = asyncio.Lock()
        self._started = asyncio.Event()
        self._rescan_waits = False

    @property
    def routes(self) -> Routes:
        return self.fronts.routes

    async def start(self) -> None:
        """Opens the devices and loads the first models, or raises `UserError`. Call `stop` in either case."""
        settings, fleet, models = self._settings, self.fleet, self._models
        found = catalogue.Catalogue.of(self._entries) if self._entries else catalogue.at_start(settings)
        report_skipped(models, found)
        models.ask(*(Change(name, listed, "rescan") for name, listed in found.models.items()))
        selections = [version.entry.selection for version in models.state.versions.values()]
        may_grow = not self._entries and (settings.allow_model_control or settings.watch)
        if may_grow:
            selections += [catalogue.selection_of(each, settings) for each in (ModelTable(), *settings.tables.values())]
        first: list[Version] = []
        await together(fleet.open(dict.fromkeys(selections), list_all=not self._entries), self._import_first(first))
        models.send(Started([each.id for each in first]))
        loads = models.ask(*(Wanted(each.entry.name, each.entry.version, "load_if_room") for each in first))
        await asyncio.gather(*loads, fleet.until(lambda state: state.phase != "starting"))
        if not may_grow and all(version.is_routed for version in models.state.versions.values()):
            await self._close_unused_devices()
        models.started = True
        models.send()
        defaults = [model.default for model in self.routes.models.values()]
        if defaults and not any(each.answers for each in defaults) and not (may_grow and settings.watch):
            models.started = False
            raise UserError(". ".join(each.reason or "" for each in defaults))
        for model in self.routes.placed():
            if not model.ready:
                log.error("%s", model.failure)
        await self.fronts.catch_up()
        self._started.set()
        self._tasks.spawn(self._keep_time())
        self._tasks.spawn(self._keep_cache_small())
        self._tasks.spawn(fleet.find_missing())
        if settings.watch and not self._entries:
            self._tasks.spawn(self._keep_watching())

    async def _import_first(self, first: list[Version]) -> None:
        """Import the versions that are loaded at the start, and add them to `first`. A named source must be sound."""
        models, is_eager = self._models, self._settings.load == "startup"
        for name, model in models.state.models.items():
            listed, default = model.listed, models.state.versions[model.versions[model.default]]
            if not listed.in_folder and len(model.versions) == 1:
                models.send(Imported(default.id, await models.deploy(default.entry)))
            for number in (None, *listed.eager[1:]) if is_eager else (None,) * default.entry.pinned:
                await models.ask(Wanted(name, number, "import"))[0]
                if (version := models.state.find(name, number)) and version.deployment:
                    first += [version] * (version not in first)
                elif version and number is None and not listed.in_folder:
                    raise UserError(version.failure)
        first.sort(key=lambda each: (not each.entry.pinned, models.state.find(each.entry.name) is not each))

    async def _close_unused_devices(self) -> None:
        for device_id, state in self.fleet.states.items():
            reasons = [each.reason for each in state.assignments.values() if each.phase == "unused"]
            if reasons and len(reasons) == len(state.assignments):
                await self.fleet.close([device_id], reasons[0] or "")

    def drain(self) -> None:
        self._models.draining = True
        self._models.send()

    async def stop(self) -> None:
        self.drain()
        self._models.stop()
        await self._tasks.cancel()
        await self._text.stop()
        await self.fleet.stop()

    async def server_snapshot(self) -> ServerSnapshot:
        return await self.fronts.server_snapshot()

    async def encode(self, words: Words, phrases: Sequence[str]) -> list[bytes]:
        return await asyncio.shield(self._tasks.spawn(self._text.encode(words, phrases)))

    async def available(self) -> dict[str, list[str]]:
        return {name: sorted(model.versions, key=int) for name, model in (await self._on_disk()).models.items()}

    async def imported(self) -> list[ServedModel]:
        defaults = map(self._models.state.find, self._models.state.models)
        return [self._models.world.served(each) for each in defaults if each and each.deployment and not each.is_routed]

    async def describe(self, name: str, version: str | None) -> ServedModel:
        while True:
            route = self.routes.version(name, version)
            if (found := self._models.state.find(route.name, route.version)) and found.deployment:
                return self._models.world.served(found)
            await self._models.ask(Wanted(route.name, route.version, "import"))[0]

    async def load_on_demand(self, name: str, version: str | None) -> None:
        """Loads a version for a request. Any number of callers cause one load, which goes on even if they all leave."""
        reply = await self._models.ask(Wanted(name, version, "load"))[0]
        if reply.error:
            raise RequestError("no_device", reply.error)
        self.routes.version(name, version)

    async def load(self, name: str, version: str | None) -> ServedModel:
        """Loads a model for a client. The name is looked up among what the operator serves, never used as a path."""
        self._check_control()
        return await asyncio.shield(self._tasks.spawn(self._load(name, version)))

    async def _load(self, name: str, version: str | None) -> ServedModel:
        async with self._scanning:
            found = await self._on_disk()
        if (listed := found.models.get(name)) is None:
            if why := found.skipped.get(name):
                raise RequestError("model_not_found", f"the served folder has no {name!r}; {why}")
            raise UnknownModel(f"the served folder has no {name!r}", "it has", [*found.models])
        if version and version not in listed.versions:
            numbers = listing(sorted(listed.versions, key=int))
            raise RequestError("model_not_found", f"{name} has no version {version[:40]!r}; it has: {numbers}")
        reply = await self._models.change(Change(name, listed, "client", version or listed.default))
        if reply.model is None:
            old = self.routes.models.get(name)
            kept = ". The old model is still serving" if old and old.default.answers else ""
            raise RequestError("load_failed", f"{reply.error}{kept}")
        await self.fronts.catch_up()
        return reply.model

    async def unload(self, name: str) -> None:
        self._check_control()
        await self._models.change(Change(self.routes.model(name).default.name, None, "client"))
        await self.fronts.catch_up()

    def rescan(self) -> None:
        """Begins to bring the models into line with their folders, once the server has started."""
        if not self._rescan_waits:
            self._rescan_waits = True
            self._tasks.spawn(self._rescan())

    async def _rescan(self) -> None:
        await self._started.wait()
        log.info("Rescanning the models' folders")
        await asyncio.gather(*await self._follow_folders(at_once=True))
        await self.fronts.catch_up()
        answering = sum(model.default.answers for model in self.routes.models.values())
        log.info("Rescanned: %d of %d models can answer", answering, len(self.routes.models))

    async def _follow_folders(self, *, at_once: bool) -> list[asyncio.Task[None]]:
        async with self._scanning:
            self._rescan_waits &= not at_once
            changes = await self._watcher.look(at_once=at_once)
            self._models.send()
            return [self._tasks.spawn(self._watcher.follow(change)) for change in changes]

    async def _keep_watching(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await asyncio.wait([self._tasks.spawn(self._follow_folders(at_once=False))])

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            self._models.send("time_passed")

    async def _keep_cache_small(self) -> None:
        """Let the cache drop the imports of models on disk, and prune it after loads, which add optimised copies."""
        moves = None
        while True:
            on_disk = [each for each in self._models.state.versions.values() if each.phase == "on_disk"]
            released = [each.deployment.prepared.lease.release() for each in on_disk if each.deployment]
            if any(released) or moves != self.fronts.moves.total():
                moves = self.fronts.moves.total()
                try:
                    await asyncio.to_thread(pruning.keep_within, self._settings.cache_limit)
                except OSError as error:
                    log.warning("The cache cannot be kept within --cache-limit (%s); check its permissions", error)
            await asyncio.sleep(_TIDY_SECONDS)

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
