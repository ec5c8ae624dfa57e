"""Takes a version of a model from its files into service: for a request that waits, or in place of another."""

import asyncio
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tripod.devices.catalogue import Entry, Listed
from tripod.devices.fleet import Fleet
from tripod.devices.placer import Placer
from tripod.devices.publisher import Publisher
from tripod.devices.registry import Registry, Version
from tripod.devices.state import Deployment
from tripod.errors import RequestError, UserError
from tripod.models.repository import stamp_of

log = logging.getLogger(__name__)

# Each is a process that may hold torch and a whole model.
_IMPORTS_AT_ONCE = 2


class Loader:
    """Owns the keys that tell one import of a model from the next."""

    def __init__(self, fleet: Fleet, registry: Registry, publisher: Publisher, placer: Placer) -> None:
        self._fleet, self._registry, self._publisher, self._placer = fleet, registry, publisher, placer
        self._generations = itertools.count()
        self._importers = asyncio.Semaphore(_IMPORTS_AT_ONCE)

    def find(self, name: str, asked: str | None) -> Version:
        self._publisher.publish()
        route = self._publisher.routes.version(name, asked)
        return self._registry.models[route.name].versions[route.version]

    async def imported(self, version: Version) -> None:
        """Raises `UserError`."""
        async with version.importing:
            if version.broken:
                raise UserError(version.failure)
            if version.deployment is None:
                entry = version.entry
                prepared = await entry.prepare(self._importers)
                for note in prepared.notes:
                    log.warning("%s: %s", entry.title, note)
                key = f"{entry.name}#{next(self._generations)}"
                version.deployment, version.learnt = Deployment(key=key, entry=entry, prepared=prepared), {}

    async def try_import(self, version: Version) -> bool:
        """A failure is logged, and kept as the version's state."""
        try:
            await self.imported(version)
        except UserError as error:
            if not version.broken:
                log.error("%s is not served: %s", version.entry.title, error)
                self._registry.fail(version, str(error))
        return not version.broken

    async def wake(self, name: str, asked: str | None, *, evict: bool = True) -> None:
        """Returns once routes have been published in which it is placed. Without `evict` it may stay on disk."""
        placer = self._placer
        while not (version := self.find(name, asked)).placed:
            self._check_devices(version)
            with self._loading(version):
                if not await self.try_import(version):
                    continue
                async with placer.turn:
                    if self.find(name, asked) is not version or version.placed or not self._is_intact(version):
                        continue
                    model = await placer.place(version, evict=evict)
                    if not evict and placer.waits_for_room(version):
                        await placer.withdraw(version)
                        return
                    if model.has_failed and version.learnt:  # It has worked before, so the next request tries again.
                        await placer.withdraw(version)
                        raise RequestError("no_device", model.failure)
                    if model.has_failed:
                        log.error("%s", model.failure)
                    placer.offer(version)

    async def make_default(self, listed: Listed, number: str, *, reload: bool) -> Version:
        """The default until now goes on serving until this one can. Raises `UserError`, and then changes nothing."""
        registry, placer, entry = self._registry, self._placer, listed.versions[number]
        model = registry.models.get(listed.name)
        known = model and model.versions.get(number)
        is_fit = known and known.entry == entry and not known.broken
        new = known if model and known and is_fit and not (reload and known is model.default) else Version(entry)
        if problem := self.lacks_devices(entry):
            raise UserError(problem)
        with self._loading(new):
            while True:
                await self.imported(new)
                async with placer.turn:
                    if not new.placed and not self._is_intact(new):
                        continue
                    old = model.default if (model := registry.models.get(listed.name)) else None
                    if not new.placed:
                        await self._place_beside(new, old if old and old.placed else None)
                    gone = registry.adopt(listed, new)
                    registry.models[listed.name].wanted = number
                    stays = old is None or old is new or (len(listed.eager) > 1 and old.entry.version in listed.eager)
                    await placer.retire(*gone, *([] if stays or old is None else [old]))
                    return new

    async def _place_beside(self, new: Version, old: Version | None) -> None:
        placer = self._placer
        was_on_primary = old is not None and placer.view(old).on_primary
        model = await placer.place(new, replaces=old)
        if model.ready and (model.on_primary or not was_on_primary):
            placer.offer(new)
            return
        await placer.withdraw(new)
        if old and not old.placed and old.deployment and old.deployment.prepared.lease.renew():
            await placer.place(old)
            placer.offer(old)
        raise UserError(model.failure)

    def lacks_devices(self, entry: Entry) -> str | None:
        if entry.selection in self._fleet.choices:
            return None
        return f"{entry.name} needs devices that no model used at the start; restart the server"

    def _check_devices(self, version: Version) -> None:
        route = self._publisher.routes.models[version.entry.name].versions[version.entry.version]
        states = [self._fleet.states[each.id] for each in self._fleet.choice(version.entry.selection).devices]
        if not any(state.phase in ("ready", "recovering") for state in states):
            raise RequestError("no_device", f"no device can run {route.name} now ({route.reason}); see /health")

    @staticmethod
    def _is_intact(version: Version) -> bool:
        """If not, it must be imported again. The cache may have dropped it, and torch reads the source itself."""
        if version.deployment is None:
            return False
        prepared, entry = version.deployment.prepared, version.entry
        stamp = stamp_of(path for path, _, _ in entry.stamp) if prepared.model.torch else entry.stamp
        if stamp != entry.stamp or not prepared.lease.renew():
            version.deployment, version.entry = None, replace(entry, stamp=stamp)
        return version.deployment is not None

    @contextmanager
    def _loading(self, version: Version) -> Iterator[None]:
        version.loads += 1
        self._publisher.publish()
        try:
            yield
        finally:
            version.loads -= 1
            self._publisher.publish()
