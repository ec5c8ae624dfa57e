"""The API keys that a server accepts, what each may do, and the access file that holds their hashes."""

import hashlib
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tripod.config import Settings
from tripod.errors import UserError
from tripod.text import nearest, read_text, read_toml

log = logging.getLogger(__name__)

SHARED_KEY_NAME = "api-key"
"""What logs call the key that `--api-key` or `--api-key-file` gives."""
MOST_NAME_CHARACTERS = 128
_FIELDS = ("sha256", "models", "control")
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Key:
    """What the holder of one key may do. `models` is None for a key that may use every model."""

    name: str | None
    models: frozenset[str] | None
    control: bool

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models


ANYONE = Key(name=None, models=None, control=True)
"""The rights of every request on a server that has no keys."""
NOBODY = Key(name=None, models=frozenset(), control=False)
"""The rights of a request whose key has not been checked."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Keyring:
    """A server's keys, by their SHA-256 digests. A keyring that `is_required` but empty admits nobody."""

    is_required: bool
    by_digest: Mapping[bytes, Key] = field(default_factory=dict)

    def find(self, offered: bytes) -> Key | None:
        # The lookup's time depends only on the digest, which tells nothing about a key.
        return self.by_digest.get(hashlib.sha256(offered).digest()) if offered else None

    def identify(self, headers: Mapping[bytes, bytes]) -> Key | None:
        """Return the key that a request's headers hold, or None if the request is to be refused."""
        if not self.is_required:
            return ANYONE
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        return self.find(headers.get(b"x-api-key", b"")) or self.find(bearer)


def read_keys(settings: Settings) -> Keyring:
    """Read the access file and the shared key, as they are now. Raises `UserError` if either is broken."""
    keys = {}
    if path := settings.access_file:
        # A blank file is more often one that is being written, or was lost, than an order to refuse everyone.
        if not read_text(path).strip():
            raise UserError(
                f"{path} is empty; add a key with `tripod key {path} NAME`, or leave a comment in it to have none"
            )
        if not (keys := _parse(read_toml(path), path)):
            log.warning("%s holds no key; add one with `tripod key %s NAME`", path, path)
    if shared := settings.key():
        digest = hashlib.sha256(shared.encode()).digest()
        if digest in keys:
            raise UserError(
                f"{path}: [{keys[digest].name}] is the same key as --api-key, which has no limits; remove one of them"
            )
        keys[digest] = Key(name=SHARED_KEY_NAME, models=None, control=True)
    return Keyring(is_required=settings.needs_key, by_digest=keys)


def add_key(path: Path, name: str, models: Sequence[str] | None, *, control: bool) -> str:
    """Make a random key, add its hash to an access file, and return the key. The file is created if need be."""
    import tomlkit

    old_text, old_tables = (read_text(path), read_toml(path)) if path.exists() else ("", {})
    if name in old_tables:
        raise UserError(f"{path} has a key called {name} already; choose another name, or delete that table first")
    key = f"tripod_{secrets.token_urlsafe(32)}"
    table: dict[str, Any] = {"sha256": hashlib.sha256(key.encode()).hexdigest()}
    table |= ({} if models is None else {"models": list(models)}) | ({"control": True} if control else {})
    _parse({**old_tables, name: table}, path)
    text = "\n\n".join(filter(None, [old_text.rstrip(), tomlkit.dumps({name: table})]))
    try:
        # Written in place, which keeps the file's owner and any bind mount, and never leaves the file blank.
        path.touch()
        with path.open("r+b") as file:
            file.write(text.encode())
            file.truncate()
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; check the path and its permissions") from error
    return key


def _parse(tables: Mapping[str, Any], path: Path) -> dict[bytes, Key]:
    keys: dict[bytes, Key] = {}
    for name, table in tables.items():
        if problem := _problem(name, table):
            raise UserError(f"{path}: {problem}")
        if (digest := bytes.fromhex(table["sha256"])) in keys:
            raise UserError(f"{path}: [{keys[digest].name}] and [{name}] have the same sha256; give each its own key")
        models = frozenset(table["models"]) if "models" in table else None
        keys[digest] = Key(name=name, models=models, control=table.get("control", False))
    return keys


def _problem(name: str, table: Any) -> str | None:
    """Say what is wrong with one table of an access file. No value is quoted, since it might be a key."""
    if not isinstance(table, dict):
        return f'{name} is not a table; write each key as [NAME], with sha256 = "..." on the next line'
    if not (0 < len(name) <= MOST_NAME_CHARACTERS and name.isprintable()):
        return f"{name[:40]!a} cannot be a key's name; use 1 to {MOST_NAME_CHARACTERS} printable characters"
    if name == SHARED_KEY_NAME:
        return f"[{name}] is what logs call the key of --api-key; choose another name"
    for each in table.keys() - set(_FIELDS):
        if isinstance(table[each], dict):
            return f'[{name}.{each}] has a dot in its name; write ["{name}.{each}"]'
        return f"[{name}] has the unknown field {each!r}; did you mean {nearest(each, _FIELDS)!r}?"
    if not (isinstance(digest := table.get("sha256"), str) and _SHA256.fullmatch(digest)):
        return f"[{name}] needs sha256, as the 64 hex digits of the key's hash and not the key; `tripod key` writes it"
    if not (isinstance(models := table.get("models", []), list) and all(isinstance(each, str) for each in models)):
        return f'models in [{name}] is not a list of names; write models = ["NAME"], or leave it out for all'
    if not isinstance(table.get("control", False), bool):
        return f"control in [{name}] is neither true nor false; write control = true, without quotes"
    return None
