"""The models that the server offers, each one's versions, and which of those are in memory."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from tripod.devices.catalogue import Entry, Listed
from tripod.devices.state import Assignment, Deployment

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Version:
    """One version of a model, as its files were at one time."""

    entry: Entry
    deployment: Deployment | None = None
    """Set once it has been imported."""
    placed: bool = False
    """Whether it is assigned to its devices, and the fronts send it requests."""
    loads: int = 0
    """How many are under way or waiting their turn."""
    failure: str | None = None
    """Why its files, as they are now, cannot be served. An earlier state of them may still be."""
    broken: bool = False
    learnt: dict[str, Assignment] = field(default_factory=dict)
    """By device, what the loads that succeeded found out."""
    denied_room: bool = False
    placed_at: float = 0
    load_seconds: float = 0
    importing: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def key(self) -> str:
        assert self.deployment is not None
        return self.deployment.key


@dataclass(slots=True, eq=False)
class Model:
    """`wanted` is the version that should be the default. It is not while it is broken, or still being loaded."""

    listed: Listed
    versions: dict[str, Version]
    wanted: str
    default: Version


class Registry:
    """Owns the models by name. Only the supervisor and its helpers change it."""

    def __init__(self) -> None:
        self.models: dict[str, Model] = {}
        self.retiring: list[Deployment] = []
        """Taken out of the routes, and finishing their requests."""
        self.skipped: dict[str, str] = {}
        self.unloaded: set[str] = set()
        """Taken out of service by a client, until one loads them."""

    def versions(self) -> Iterator[Version]:
        return (version for model in self.models.values() for version in model.versions.values())

    def placed(self) -> list[Version]:
        return [version for version in self.versions() if version.placed]

    def is_pinned(self, version: Version) -> bool:
        model = self.models.get(version.entry.name)
        return version.entry.pinned and model is not None and model.default is version

    def adopt(self, listed: Listed, default: Version | None = None) -> list[Version]:
        """Takes the folder's word for a model's versions, except for `default`. Returns the versions that have gone."""
        model = self.models.get(listed.name)
        old = model.versions if model else {}
        versions = {
            number: known if (known := old.get(number)) and known.entry == entry else Version(entry)
            for number, entry in listed.versions.items()
        }
        wanted = self.wanted(listed)
        default = default or versions[wanted]
        versions[default.entry.version] = default
        model = self.models[listed.name] = Model(listed, versions, wanted, default)
        self._fall_back(model)
        return [each for each in old.values() if each not in versions.values()]

    def wanted(self, listed: Listed) -> str:
        """A client's choice of default stands until the folder's own changes."""
        model = self.models.get(listed.name)
        stands = model and model.listed.default == listed.default and model.wanted in listed.versions
        return model.wanted if model and stands else listed.default

    def fail(self, version: Version, reason: str) -> None:
        version.failure, version.broken = reason, True
        if model := self.models.get(version.entry.name):
            self._fall_back(model)

    @staticmethod
    def _fall_back(model: Model) -> None:
        failed = model.default.entry
        lower = [model.versions[number] for number in model.listed.candidates if int(number) < int(failed.version)]
        if model.default.broken and (sound := [each for each in lower if not each.broken]):
            model.default = sound[0]
            log.warning("%s is broken, so the default is version %s", failed.title, model.default.entry.version)
