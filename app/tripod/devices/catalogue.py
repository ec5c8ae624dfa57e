"""Which models the settings ask for, and how each is to be placed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tripod.config import ModelTable, Settings
from tripod.devices.plan import Selection
from tripod.errors import UserError
from tripod.models.prepare import Prepared, prepare
from tripod.models.sources import DEFAULT_MODEL, default_name, is_collection, members, split_name
from tripod_backends.toolkit import Memo


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """One model that the settings ask for."""

    name: str
    location: str
    selection: Selection
    precision: str
    engine: str
    decode: str
    max_batch: int | None
    overrides: tuple[Mapping[str, Any], ...]

    async def prepare(self) -> Prepared:
        prepared = await prepare(self.name, self.location, self.overrides)
        model = replace(prepared.model, engine=self.engine, memo=Memo(sizes_batch=self.max_batch is None))
        return replace(prepared, model=model)


def selection_of(table: ModelTable, settings: Settings) -> Selection:
    return Selection(
        devices=table.devices or settings.device,
        fallback=settings.fallback if table.fallback is None else table.fallback,
    )


def entries(settings: Settings) -> dict[str, Entry]:
    """Reads the served folders as they are now."""
    locations: dict[str, str] = {}
    sourced = {name: table.source for name, table in settings.tables.items() if table.source}
    for argument in settings.model or (() if sourced else (DEFAULT_MODEL,)):
        for name, location in _expand(argument):
            if name in locations:
                raise UserError(f"{locations[name]} and {location} are both called {name}; write NAME=SOURCE for one")
            locations[name] = location
    locations |= {name: source for name, source in sourced.items() if name not in locations}
    for name in locations:
        if name in ("", ".", "..") or "/" in name or not name.isprintable():
            raise UserError(f"{name!r} cannot be a model's name in a URL; write NAME=SOURCE")
    if not settings.allow_model_control:
        if not locations:
            raise UserError(f"{', '.join(settings.model)} holds no model; add one, or name a file or a hub id")
        if stray := [name for name in settings.tables if name not in locations]:
            raise UserError(f"[models.{stray[0]}] has no source and names none of {', '.join(locations)}; add source")
    return {name: _entry(name, location, settings) for name, location in locations.items()}


def only_entry(settings: Settings) -> Entry:
    """The model that the command line names, or the only one that the settings do."""
    served = entries(settings)
    named = [entry for name, entry in served.items() if not (name in settings.tables and settings.tables[name].source)]
    if len(found := named or list(served.values())) != 1:
        raise UserError(f"this takes one model, but there are {', '.join(served)}; name one file or folder")
    return found[0]


def _expand(argument: str) -> list[tuple[str, str]]:
    name, location = split_name(argument)
    if not is_collection(location):
        return [(default_name(location) if name is None else name, location)]
    found = members(Path(location).expanduser())
    if name is not None and len(found) > 1:
        raise UserError(f"{location} holds {len(found)} models, so it cannot be called {name}; leave the name out")
    return [(name or default_name(str(path)), str(path)) for path in found]


def _entry(name: str, location: str, settings: Settings) -> Entry:
    table = settings.tables.get(name, ModelTable())
    return Entry(
        name=name,
        location=location,
        selection=selection_of(table, settings),
        precision=table.precision or settings.precision,
        engine=table.engine or settings.engine,
        decode=settings.decode,
        max_batch=table.max_batch or settings.max_batch,
        overrides=(settings.for_every_model(), table.given()),
    )
