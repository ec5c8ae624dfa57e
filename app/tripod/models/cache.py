"""Imported models, keyed by content. An entry that is damaged, or was dropped, is rebuilt."""

import asyncio
import dataclasses
import errno
import hashlib
import json
import logging
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from filelock import FileLock, Timeout

from tripod.errors import CacheFull, UserError
from tripod.models.external import external_files
from tripod.models.facts import Facts, Wishes
from tripod.models.pruning import ABOUT, MANIFEST, Lease, is_full, keep_within, prune
from tripod.models.sources import Source
from tripod_backends.toolkit import cache_folder

log = logging.getLogger(__name__)

# Raise this whenever importers would produce something different from the same source.
_FORMAT = 4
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


async def imported(
    source: Source, wishes: Wishes, build: Callable[[Path], Awaitable[Facts]], limit_bytes: int | None
) -> tuple[Facts, Path, Lease]:
    """The entry's facts and folder. `build` fills an empty folder, and is called only if there is no sound entry."""
    try:
        entry = cache_folder().absolute() / "models" / await asyncio.to_thread(_key, source, wishes)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; check its permissions") from error
    lease = Lease(entry)
    # A sound entry is read without the lock, so a cache baked into a read-only image works.
    if facts := await asyncio.to_thread(_read, entry, lease):
        return facts, entry, lease
    while True:
        try:
            facts = await _built(source, entry, lease, build)
            if limit_bytes is not None:
                await asyncio.to_thread(keep_within, limit_bytes)
            return facts, entry, lease
        except OSError as error:
            if not is_full(error):
                raise UserError(
                    f"cannot write to the cache {entry.parent}: {error.strerror}; "
                    "set TRIPOD_CACHE_DIR to a writable folder"
                ) from error
            if not (await asyncio.to_thread(prune, 0))[0]:
                raise UserError(
                    f"the cache {cache_folder()} is full ({error.strerror}), so {source.path} cannot be imported; "
                    "free space on its disk, or set TRIPOD_CACHE_DIR to a larger one"
                ) from error
            log.warning("The cache's disk was full, so all that is not in use was dropped; lower --cache-limit")


async def _built(source: Source, entry: Path, lease: Lease, build: Callable[[Path], Awaitable[Facts]]) -> Facts:
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = await _locked(entry.with_suffix(".lock"))
    try:
        return await asyncio.to_thread(_read, entry, lease) or await _rebuild(source, entry, lease, build)
    finally:
        lock.release()


async def _locked(path: Path) -> FileLock:
    lock = FileLock(path)
    while True:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            await asyncio.sleep(0.1)
        else:
            return lock


async def _rebuild(source: Source, entry: Path, lease: Lease, build: Callable[[Path], Awaitable[Facts]]) -> Facts:
    if entry.exists():
        log.warning("The cache entry %s is damaged, and will be rebuilt", entry)
    partial = entry.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        facts = await build(partial)
        (partial / ABOUT).write_text(json.dumps({"source": str(source.path)}))
        await asyncio.to_thread(_seal, partial, facts)
        shutil.rmtree(entry, ignore_errors=True)
        partial.rename(entry)
        lease.renew()
    except CacheFull as error:
        raise OSError(errno.ENOSPC, str(error)) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return facts


def _seal(folder: Path, facts: Facts) -> None:
    values = json.dumps(dataclasses.asdict(facts))
    (folder / "facts.json").write_text(values)
    (folder / MANIFEST).write_text(json.dumps({path.name: digest(path) for path in folder.iterdir()}))


def _read(entry: Path, lease: Lease) -> Facts | None:
    if not lease.renew():
        return None
    try:
        manifest = json.loads((entry / MANIFEST).read_text())
        if "facts.json" in manifest and all(digest(entry / name) == known for name, known in manifest.items()):
            return Facts(**json.loads((entry / "facts.json").read_text()))
    except (OSError, ValueError, TypeError, AttributeError):
        pass
    lease.release()
    return None
