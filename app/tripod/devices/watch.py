"""Follows the served folders: at once for SIGHUP, and with --watch whenever they have changed and come to rest."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from tripod.config import Settings
from tripod.devices.catalogue import Catalogue, Listed, scan
from tripod.devices.loader import Loader
from tripod.devices.placer import Placer
from tripod.devices.registry import Registry, Version
from tripod.errors import RequestError, UserError
from tripod.text import user_path

log = logging.getLogger(__name__)

_MOST_SKIPPED_LINES = 100


def report_skipped(registry: Registry, catalogue: Catalogue) -> None:
    news = [reason for name, reason in catalogue.skipped.items() if registry.skipped.get(name) != reason]
    for reason in news[:_MOST_SKIPPED_LINES]:
        log.warning("Not served: %s", reason)
    if len(news) > _MOST_SKIPPED_LINES:
        log.warning("Not served: %d more; /v1/models lists them", len(news) - _MOST_SKIPPED_LINES)
    registry.skipped = dict(catalogue.skipped)


def _being_written(files: Collection[Path]) -> set[Path]:
    """Those that a process of this host has open for writing, as far as this user may see."""
    written = {
        file.path
        for process in psutil.process_iter(["open_files"])
        for file in process.info["open_files"] or ()
        if getattr(file, "mode", "r") != "r"
    }
    return {file for file in files if str(file.resolve()) in written}


class Follower:
    """Brings the registry into line with the folders. The caller sees to it that nothing else does so meanwhile."""

    def __init__(self, settings: Settings, registry: Registry, loader: Loader, placer: Placer) -> None:
        self._settings, self._registry, self._loader, self._placer = settings, registry, loader, placer
        self._folders = [path for each in settings.model if (path := user_path(each)).is_dir()]
        self._last = Catalogue(models={}, skipped={})
        self._problem: str | None = None

    async def look(self, *, at_once: bool) -> None:
        """`at_once` also tries again what has failed. Otherwise a model must be as it was at the last look."""
        try:
            if missing := [folder for folder in self._folders if not folder.is_dir()]:
                raise UserError(f"{missing[0]} has gone; mount it again")
            found = await asyncio.to_thread(scan, self._settings)
        except UserError as error:
            if at_once or str(error) != self._problem:
                log.error("The models stay as they are, because %s", error)
            self._problem = str(error)
            return
        registry, last, self._last, self._problem = self._registry, self._last, found, None
        if at_once or found.skipped == last.skipped:
            report_skipped(registry, found)
        for name in [name for name in registry.models if name not in found.models]:
            if at_once or name not in last.models:
                log.info("Unloading %s, because its files have gone", name)
                async with self._placer.turn:
                    await self._placer.retire(*registry.models.pop(name).versions.values())
        registry.unloaded &= found.models.keys()
        for listed in await self._changed(found, last, at_once=at_once):
            await self._follow(listed, retry=at_once)

    async def _changed(self, found: Catalogue, last: Catalogue, *, at_once: bool) -> list[Listed]:
        def differs(listed: Listed) -> bool:
            model = self._registry.models.get(listed.name)
            return not model or model.listed != listed or (at_once and any(v.failure for v in model.versions.values()))

        changed = [
            listed
            for name, listed in found.models.items()
            if name not in self._registry.unloaded and differs(listed) and (at_once or listed == last.models.get(name))
        ]
        if at_once or not changed:
            return changed
        files = {each.name: {path for e in each.versions.values() for path, _, _ in e.stamp} for each in changed}
        written = await asyncio.to_thread(_being_written, set[Path]().union(*files.values()))
        return [listed for listed in changed if written.isdisjoint(files[listed.name])]

    async def _follow(self, listed: Listed, *, retry: bool) -> None:
        registry, eager = self._registry, self._settings.load == "startup"
        model, number = registry.models.get(listed.name), registry.wanted(listed)
        entry, serving = listed.versions[number], model.default if model and _is_serving(model.default) else None
        failure = None
        if serving and serving.entry != entry:
            log.info("Loading %s, whose files are new", entry.title)
            try:
                serving = await self._loader.make_default(listed, number, reload=False)
            except UserError as error:
                failure = str(error)
                log.error("%s is not served: %s. The old model is still serving", entry.title, error)
        async with self._placer.turn:
            if model := registry.models.get(listed.name):
                failed = [each for each in model.versions.values() if each.broken and retry]
                model.versions = {n: each for n, each in model.versions.items() if each not in failed}
            else:
                failed = []
            gone = registry.adopt(listed, serving)
            wanted = registry.models[listed.name].versions[number]
            if problem := self._loader.lacks_devices(entry):
                log.error("%s", problem)
                for version in registry.models[listed.name].versions.values():
                    version.failure, version.broken = problem, True
            if serving:
                serving.failure = None
            if failure:
                wanted.failure, wanted.broken = failure, wanted is not serving
            await self._placer.retire(*gone, *failed)
        for asked in (None, *listed.eager[1:]) if eager else (None,) * entry.pinned:
            with suppress(RequestError):  # It has been logged, and is the model's state.
                await self._loader.wake(listed.name, asked, evict=entry.pinned and asked is None)


def _is_serving(version: Version) -> bool:
    return version.placed and not version.broken
