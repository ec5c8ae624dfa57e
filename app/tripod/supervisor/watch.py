"""Follows the served folders: at once for SIGHUP, and with --watch whenever they have changed and come to rest."""

import asyncio
import logging
from collections.abc import Collection
from pathlib import Path

import psutil

from tripod.config import Settings
from tripod.errors import UserError
from tripod.supervisor.catalogue import Catalogue, scan
from tripod.supervisor.models.events import Change, Wanted
from tripod.supervisor.models.runner import ModelRunner
from tripod.text import user_path

log = logging.getLogger(__name__)

_MOST_SKIPPED_LINES = 100


def report_skipped(models: ModelRunner, catalogue: Catalogue) -> None:
    news = [reason for name, reason in catalogue.skipped.items() if models.skipped.get(name) != reason]
    for reason in news[:_MOST_SKIPPED_LINES]:
        log.warning("Not served: %s", reason)
    if len(news) > _MOST_SKIPPED_LINES:
        log.warning("Not served: %d more; /v1/models lists them", len(news) - _MOST_SKIPPED_LINES)
    models.skipped = dict(catalogue.skipped)


def _being_written(files: Collection[Path]) -> set[Path]:
    """Returns the files that a process of this host has open for writing, as far as this user may see."""
    written = {
        file.path
        for process in psutil.process_iter(["open_files"])
        for file in process.info["open_files"] or ()
        if getattr(file, "mode", "r") != "r"
    }
    return {file for file in files if str(file.resolve()) in written}


class FolderWatcher:
    """Finds the changes that bring the served models into line with their folders."""

    def __init__(self, settings: Settings, models: ModelRunner) -> None:
        self._settings, self._models = settings, models
        self._folders = [path for each in settings.model if (path := user_path(each)).is_dir()]
        self._last = Catalogue(models={}, skipped={})
        self._problem: str | None = None

    async def look(self, *, at_once: bool) -> list[Change]:
        """Returns the changes to models whose files have come to rest.

        `at_once` does not wait, and retries failures.
        """
        try:
            if missing := [folder for folder in self._folders if not folder.is_dir()]:
                raise UserError(f"{missing[0]} has gone; mount it again")
            found = await asyncio.to_thread(scan, self._settings)
        except UserError as error:
            if at_once or str(error) != self._problem:
                log.error("The models stay as they are, because %s", error)
            self._problem = str(error)
            return []
        state, last, self._last, self._problem = self._models.state, self._last, found, None
        if at_once or found.skipped == last.skipped:
            report_skipped(self._models, found)
        changing = {change.name for change in state.changes}

        def is_due(name: str) -> bool:
            model, listed = state.models.get(name), found.models.get(name)
            differs = (model and model.listed) != listed if name not in state.unloaded else listed is None
            if not at_once:
                return differs and name not in changing and listed == last.models.get(name)
            has_failed = model is not None and any(state.versions[each].failure for each in model.versions.values())
            return differs or has_failed or name in changing

        due = {name: found.models.get(name) for name in (*state.models, *state.unloaded, *found.models) if is_due(name)}
        if due and not at_once:
            files = {
                name: {path for e in each.versions.values() for path, _, _ in e.stamp}
                for name, each in due.items()
                if each
            }
            written = await asyncio.to_thread(_being_written, set[Path]().union(*files.values()))
            due = {name: each for name, each in due.items() if written.isdisjoint(files.get(name, ()))}
        return [
            Change(name, due[name], "rescan" if at_once else "watch")
            for name in sorted(due, key=found.models.__contains__)
        ]

    async def follow(self, change: Change) -> None:
        """Make a change, and then load the versions that start-up would have loaded. A failure has been logged."""
        if change.listed is None and change.name in self._models.state.models:
            log.info("Unloading %s, because its files have gone", change.name)
        await self._models.change(change)
        if (listed := change.listed) is None:
            return
        is_eager, is_pinned = self._settings.load == "startup", listed.versions[listed.default].pinned
        for number in (None, *listed.eager[1:]) if is_eager else (None,) * is_pinned:
            wanted = Wanted(listed.name, number, "load" if is_pinned and not number else "load_if_room")
            await self._models.ask(wanted)[0]
