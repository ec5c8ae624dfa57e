"""Writes model settings, keeping what a file already holds, comments too."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from tripod.errors import UserError
from tripod.text import read_text


def write_settings(path: Path, values: Mapping[str, Any], table: str | None = None) -> None:
    """Writes values into a TOML file. With `table`, they go under `[models.<table>]`."""
    try:
        document = tomlkit.parse(read_text(path) if path.exists() else "")
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML ({error}); choose another file with -o") from error
    section: Any = document
    if table is not None:
        section = document.setdefault("models", tomlkit.table(is_super_table=True)).setdefault(table, tomlkit.table())
    for key, value in values.items():
        if key.replace("_", "-") in section:
            key = key.replace("_", "-")
        if isinstance(value, tuple | list):
            value = tomlkit.item(list(value)).multiline(len(value) > 8)
        elif isinstance(value, Mapping):
            (inline := tomlkit.inline_table()).update(value)
            value = inline
        section[key] = value
    try:
        path.write_text(tomlkit.dumps(document), encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; choose another file with -o") from error
