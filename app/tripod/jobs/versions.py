"""Finds the model that a command's argument names, which may be one version of a folder: FOLDER@VERSION."""

from dataclasses import replace

from tripod.config import Settings
from tripod.errors import UserError
from tripod.supervisor.catalogue import Entry, at_start, only_entry
from tripod.supervisor.routes import listing
from tripod.text import user_path


def versioned_entry(settings: Settings) -> Entry:
    """Return `only_entry`, or the version that follows `@`. After a hub id, `@` still gives a revision."""
    source = settings.model[0] if len(settings.model) == 1 else ""
    folder, _, version = source.rpartition("@")
    if not folder or user_path(source).exists() or not user_path(folder).exists():
        return only_entry(settings)
    settings = settings.model_copy(update={"model": (folder,)})
    entry = only_entry(settings)
    versions = at_start(settings).models[entry.name].versions
    if version not in versions:
        raise UserError(f"{folder} has no version {version!r}; it has: {listing([*versions])}")
    return replace(entry, version=version, stamp=versions[version].stamp, problem=versions[version].problem)
