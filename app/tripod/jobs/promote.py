"""Makes one version of a model its lasting default, after checking that the version loads."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from tripod import loop
from tripod.config import ModelTable, Settings
from tripod.errors import UserError
from tripod.inference.service import Service
from tripod.jobs.output_files import replacing
from tripod.models import repository
from tripod.models.sources import default_name
from tripod.supervisor.catalogue import Entry, scan

log = logging.getLogger(__name__)


def promote_version(settings: Settings, folder: Path, version: str) -> dict[str, Any]:
    """Write `default_version` in the model's `tripod.toml`, and return the report of `tripod promote --json`.

    Raises `UserError`, and changes nothing, if the version is missing or does not load on the devices of `settings`.
    """
    layout, path = repository.layout(folder), folder / "tripod.toml"
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; name the model's folder, which holds its numbered versions")
    if not layout.versions:
        raise UserError(
            f"{folder} has no numbered versions; name the folder of one model, laid out as {folder / '1/model.onnx'}"
        )
    if version not in layout.versions:
        reason = layout.skipped.get(version) or f"choose one of {', '.join(reversed(layout.versions))}"
        raise UserError(f"{folder} has no version {version}; {reason}")
    entry = _entry(settings, folder, version)
    try:
        loop.run(_load(settings, entry))
    except UserError as error:
        raise UserError(f"{entry.title} was not promoted, because it does not load: {error}") from error
    _write(path, version)
    previous = layout.default_version or next(iter(layout.config.eager(layout.candidates)), None)
    return {"model": entry.name, "version": version, "previous": previous, "written": str(path)}


def _entry(settings: Settings, folder: Path, version: str) -> Entry:
    """Return the version as a server would see it after the promotion."""
    name = default_name(str(folder))
    table = settings.tables.get(name, ModelTable())
    if table.default_version not in (None, version):
        raise UserError(
            f"the config file sets default_version = {table.default_version} in [models.{name}], "
            "which would overrule the promotion; remove that line"
        )
    promoted = table.model_copy(update={"default_version": version, "source": str(folder)})
    listed = scan(settings.model_copy(update={"model": (), "tables": {name: promoted}})).models[name]
    return replace(listed.versions[version], pinned=True, is_served=False)


async def _load(settings: Settings, entry: Entry) -> None:
    async with Service(settings, [entry]):
        log.info("%s loads and passes its checks", entry.title)


def _write(path: Path, version: str) -> None:
    """Replace the file in one step, so that no server reads half of it."""
    from tripod.models.settings_file import write_settings

    value = int(version) if version == str(int(version)) else version  # TOML has no numbers such as 02.
    try:
        with replacing(path.resolve()) as new:
            if path.exists():
                shutil.copy(path, new)
            write_settings(new, {"default_version": value})
    except UserError as error:
        if not isinstance(cause := error.__cause__, OSError):
            raise
        raise UserError(f"cannot write {path}: {cause.strerror}; run this as a user who may change it") from error
