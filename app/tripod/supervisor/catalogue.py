"""Scans the settings and the served folders for models and their versions."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

from tripod.config import ModelTable, Settings
from tripod.errors import UserError
from tripod.models import repository
from tripod.models.prepare import Prepared, prepare
from tripod.models.sources import DEFAULT_MODEL, TENSORFLOW, Source, default_name, locate_version, split_name
from tripod.models.triton import CONFIG, Signature
from tripod.supervisor.plan import Selection
from tripod.text import user_path
from tripod_backends import LoadState

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """One version of a model, as its files are now. `problem` is what is wrong with them at first sight."""

    name: str
    location: str
    version: str
    numbered: bool
    filename: str | None
    signature: Signature | None
    stamp: repository.Stamp
    problem: str | None
    selection: Selection
    precision: str
    engine: str
    decode: str
    max_batch: int | None
    pinned: bool
    overrides: tuple[Mapping[str, Any], ...]
    cache_limit_bytes: int
    is_served: bool = True
    """False in a command or a `Classifier`, which may end before another engine could pay off."""

    @property
    def title(self) -> str:
        return f"{self.name} version {self.version}" if self.numbered else self.name

    def batch_size(self, usual: int) -> int:
        return self.max_batch or min(usual, (self.signature and self.signature.max_batch_size) or usual)

    async def prepare(self, importers: AbstractAsyncContextManager[object] | None = None) -> Prepared:
        """Import this version. Every failure is a `UserError`, so that one model's files cannot stop the others."""
        if self.problem:
            raise UserError(self.problem)
        try:
            return await self._prepare(importers)
        except UserError:
            raise
        except Exception as error:
            log.debug("Importing %s failed unexpectedly", self.title, exc_info=error)
            raise UserError(
                f"importing {self.location} failed unexpectedly ({type(error).__name__}: {error}); "
                "check its files and settings, and report this with the output of --log-level debug"
            ) from error

    async def _prepare(self, importers: AbstractAsyncContextManager[object] | None) -> Prepared:
        source: str | Source = self.location
        if self.numbered:
            folder = user_path(self.location)
            source = await asyncio.to_thread(locate_version, folder, self.version, self.filename)
        prepared = await prepare(
            self.name,
            source,
            self.overrides,
            signature=self.signature,
            importers=importers,
            cache_limit_bytes=self.cache_limit_bytes,
        )
        model = replace(prepared.model, engine=self.engine, memo=LoadState(auto_batch=self.max_batch is None))
        return replace(prepared, model=model)


@dataclass(frozen=True, slots=True, kw_only=True)
class Listed:
    """One model. `eager` are the versions that its policy loads, and `candidates` those that may be its default.

    Both are highest first, except that the version which `default_version` has `promoted` leads `eager`.
    A model that was found `in_folder` may be broken without stopping the start.
    """

    name: str
    versions: Mapping[str, Entry]
    eager: Sequence[str]
    candidates: Sequence[str]
    in_folder: bool
    promoted: str | None = None

    @property
    def default(self) -> str:
        return self.eager[0]


@dataclass(frozen=True, slots=True, kw_only=True)
class Catalogue:
    """The models that a scan found. `skipped` says why each of the folders' other entries is not served."""

    models: Mapping[str, Listed]
    skipped: Mapping[str, str]

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> Self:
        models = [
            Listed(name=e.name, versions={e.version: e}, eager=[e.version], candidates=[e.version], in_folder=False)
            for e in entries
        ]
        return cls(models={model.name: model for model in models}, skipped={})


def selection_of(table: ModelTable, settings: Settings) -> Selection:
    return Selection(
        devices=table.devices or settings.device,
        fallback=settings.fallback if table.fallback is None else table.fallback,
    )


def scan(settings: Settings) -> Catalogue:
    """Reads the served folders as they are now."""
    locations: dict[str, tuple[str, bool]] = {}
    skipped: dict[str, str] = {}
    sourced = {name: table.source for name, table in settings.tables.items() if table.source}
    try:
        for argument in settings.model or (() if sourced else (DEFAULT_MODEL,)):
            for name, place in _expand(argument, skipped).items():
                if name in locations:
                    raise UserError(
                        f"{locations[name][0]} and {place[0]} are both called {name}; write NAME=SOURCE for one"
                    )
                locations[name] = place
        locations |= {name: (source, False) for name, source in sourced.items() if name not in locations}
        if bad := [name for name in locations if not _is_name(name)]:
            raise UserError(f"{bad[0]!r} cannot be a model's name in a URL; write NAME=SOURCE")
        models = {name: _listed(name, *place, settings, skipped) for name, place in locations.items()}
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; check its permissions") from error
    return Catalogue(models=models, skipped=skipped)


def at_start(settings: Settings) -> Catalogue:
    """Scan the served folders at start-up. Unless models may come later, what the settings name must be there."""
    found = scan(settings)
    if not (settings.allow_model_control or settings.watch):
        if not found.models:
            reasons = "".join(f". {reason}" for reason in [*found.skipped.values()][:5])
            raise UserError(f"{', '.join(settings.model)} holds no model; add one, or name a file or a hub id{reasons}")
        if stray := [name for name in settings.tables if name not in found.models]:
            names = ", ".join(found.models)
            raise UserError(f"[models.{stray[0]}] has no source and names none of {names}; add source")
    return found


def only_entry(settings: Settings) -> Entry:
    """Return the default version of the one model that a command or `Classifier` runs.

    That version stays in memory, and gives only its scores.
    """
    served = at_start(settings).models
    named = [model for name, model in served.items() if not (name in settings.tables and settings.tables[name].source)]
    if len(found := named or list(served.values())) != 1:
        raise UserError(f"this takes one model, but there are {', '.join(served)}; name one file or folder")
    entry = found[0].versions[found[0].default]
    return replace(entry, pinned=True, is_served=False, overrides=(*entry.overrides, {"keep_outputs": None}))


def _is_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and name.isprintable()


def _expand(argument: str, skipped: dict[str, str]) -> dict[str, tuple[str, bool]]:
    """Return each model's location by its name, and whether the model was found in a folder."""
    name, location = split_name(argument)
    if not repository.is_collection(location):
        return {default_name(location) if name is None else name: (location, False)}
    paths, others = repository.contents(user_path(location))
    if name is not None:  # A model may have been converted from the TensorFlow file that lies beside it.
        paths = [path for path in paths if path.suffix.lower() not in TENSORFLOW] or paths
    if name is not None and len(paths) > 1:
        raise UserError(f"{location} holds {len(paths)} models, so it cannot be called {name}; leave the name out")
    found: dict[str, tuple[str, bool]] = {}
    for path in sorted(paths, key=lambda path: path.suffix.lower() in TENSORFLOW):  # Its conversion gets the name.
        own = name or default_name(str(path))
        if own in found:
            others[path.name] = f"{path} would be called {own}, as {found[own][0]} is; rename one"
        elif not _is_name(own):
            others[path.name] = f"{own!r} cannot be a model's name in a URL; rename it"
        else:
            found[own] = str(path), True
    skipped |= {_encodable(entry): _encodable(reason) for entry, reason in others.items()}
    return found


def _encodable(text: str) -> str:
    """Make a file's name fit to be a model's name, since it need not be valid UTF-8."""
    return text.encode(errors="replace").decode()


def _listed(name: str, location: str, in_folder: bool, settings: Settings, skipped: dict[str, str]) -> Listed:
    table, path = settings.tables.get(name, ModelTable()), user_path(location)
    layout = repository.layout(path)
    config, numbers = layout.config, layout.versions or ("1",)
    promoted, problem = table.default_version or layout.default_version, layout.problem
    if promoted is not None and promoted not in numbers:
        problem = problem or (
            f"default_version is {promoted}, but the versions in {location} are {', '.join(reversed(numbers))}; "
            "put that version back, or promote another"
        )
        promoted = None
    skipped |= {f"{name}/{number}": _encodable(why) for number, why in layout.skipped.items() if number != promoted}
    overrides = settings.for_every_model(), table.given()
    label_files = [*(each.labels for each in config.signature.outputs), *(each.get("labels") for each in overrides)]
    is_tritons = bool(layout.versions) or (path / CONFIG).is_file()
    versions = {
        number: Entry(
            name=name,
            location=location,
            version=number,
            numbered=bool(layout.versions),
            filename=config.filename,
            signature=config.signature if is_tritons else None,
            stamp=repository.stamp(path, number if layout.versions else None, label_files),
            problem=problem,
            selection=selection_of(table, settings),
            precision=table.precision or settings.precision,
            engine=table.engine or settings.engine,
            decode=settings.decode,
            max_batch=table.max_batch or settings.max_batch,
            pinned=table.pinned,
            overrides=overrides,
            cache_limit_bytes=settings.cache_limit,
        )
        for number in numbers
    }
    candidates = layout.candidates or numbers
    eager = config.eager(candidates) or [candidates[0]]
    if promoted:  # A policy that loads one version has only chosen the default, so the promotion replaces it.
        eager = [promoted, *(each for each in eager if each != promoted and len(eager) > 1)]
    return Listed(
        name=name,
        versions=versions,
        eager=eager,
        candidates=eager if config.specific else candidates,
        in_folder=in_folder,
        promoted=promoted,
    )
