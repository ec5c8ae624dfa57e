"""Imported models, keyed by content. Any entry can be deleted while no server runs; it is then rebuilt."""

import asyncio
import dataclasses
import hashlib
import json
import logging
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from filelock import FileLock, Timeout

from tripod.errors import UserError
from tripod.models.external import external_files
from tripod.models.facts import Facts, Wishes
from tripod.models.sources import Source
from tripod_backends.toolkit import cache_folder

log = logging.getLogger(__name__)

# Raise this whenever importers would produce something different from the same source.
_FORMAT = 1
_MANIFEST = "manifest.json"
_PIECE_BYTES = 16 << 20


def digest(path: Path) -> str:
    # In large pieces: after each, this thread waits for the interpreter, which imports keep busy at start-up.
    found, piece = hashlib.sha256(), memoryview(bytearray(min(path.stat().st_size + 1, _PIECE_BYTES)))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(piece):
            found.update(piece[:size])
    return found.hexdigest()


def _key(source: Source, wishes: Wishes) -> str:
    paths = source.files() + (external_files(source.path) if source.format == "onnx" else [])
    return hashlib.sha256(repr((_FORMAT, source.format, wishes, [*map(digest, paths)])).encode()).hexdigest()[:32]


async def imported(source: Source, wishes: Wishes, build: Callable[[Path], Awaitable[Facts]]) -> tuple[Facts, Path]:
    """The entry's facts and folder. `build` fills an empty folder, and is called only if there is no sound entry."""
    try:
        entry = cache_folder().absolute() / "models" / await asyncio.to_thread(_key, source, wishes)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; check its permissions") from error
    # A sound entry is read without the lock, so a cache baked into a read-only image works.
    if facts := await asyncio.to_thread(_read, entry):
        return facts, entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = await _locked(entry.with_suffix(".lock"))
        try:
            return await asyncio.to_thread(_read, entry) or await _rebuild(entry, build), entry
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"cannot write to the cache {entry.parent}: {error.strerror}; set TRIPOD_CACHE_DIR to a writable folder"
        ) from error


async def _locked(path: Path) -> FileLock:
    lock = FileLock(path)
    while True:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            await asyncio.sleep(0.1)
        else:
            return lock


async def _rebuild(entry: Path, build: Callable[[Path], Awaitable[Facts]]) -> Facts:
    if entry.exists():
        log.warning("The cache entry %s is damaged, and will be rebuilt", entry)
    partial = entry.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        facts = await build(partial)
        await asyncio.to_thread(_seal, partial, facts)
        shutil.rmtree(entry, ignore_errors=True)
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return facts


def _seal(folder: Path, facts: Facts) -> None:
    values = json.dumps(dataclasses.asdict(facts))
    (folder / "facts.json").write_text(values)
    (folder / _MANIFEST).write_text(json.dumps({path.name: digest(path) for path in folder.iterdir()}))


def _read(entry: Path) -> Facts | None:
    try:
        manifest = json.loads((entry / _MANIFEST).read_text())
        if "facts.json" in manifest and all(digest(entry / name) == known for name, known in manifest.items()):
            return Facts(**json.loads((entry / "facts.json").read_text()))
    except (OSError, ValueError, TypeError, AttributeError):
        pass
    return None
