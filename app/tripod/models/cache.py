"""The cache of imported models, keyed by their content. An entry that is damaged, or was pruned, is rebuilt."""

import asyncio
import dataclasses
import errno
import functools
import hashlib
import json
import logging
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from filelock import FileLock, Timeout

from tripod.errors import CacheFull, UserError
from tripod.models.external import external_files
from tripod.models.metadata import ImportOptions, ModelMetadata
from tripod.models.pruning import ABOUT, MANIFEST, Lease, is_full, keep_within, prune
from tripod.models.sources import Source
from tripod_backends.toolkit import cache_folder

log = logging.getLogger(__name__)

# Raise this whenever importers would produce something different from the same source.
_FORMAT = 5
_PIECE_BYTES = 16 << 20
_MOST_ATTEMPTS = 3


class _SourceChanged(Exception):
    """A model's files changed between being hashed and being imported."""


@dataclasses.dataclass(frozen=True, slots=True)
class _Fingerprint:
    """Identifies the content of a model's files.

    `key` names the cache entry, and `changed_at` also shows a file that was replaced and then put back.
    """

    key: str
    changed_at: tuple[int, ...]


def digest(path: Path) -> str:
    # In large pieces: after each, this thread waits for the interpreter, which imports keep busy at start-up.
    found, piece = hashlib.sha256(), memoryview(bytearray(min(path.stat().st_size + 1, _PIECE_BYTES)))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(piece):
            found.update(piece[:size])
    return found.hexdigest()


def _fingerprint(source: Source, options: ImportOptions) -> _Fingerprint:
    try:
        paths = source.files() + (external_files(source.path) if source.format == "onnx" else [])
        changed_at = tuple(each for path in paths for each in _change_times(path))
        described = repr((_FORMAT, source.format, options, [*map(digest, paths)]))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; check its permissions") from error
    return _Fingerprint(hashlib.sha256(described.encode()).hexdigest()[:32], changed_at)


def _change_times(path: Path) -> list[int]:
    """Returns when a file, and each symbolic link on its path, last changed. `cp -p` cannot forge these times."""
    links = [each for each in (path, *path.parents) if each.is_symlink()]
    return [path.stat().st_ctime_ns, *(link.lstat().st_ctime_ns for link in links)]


async def imported(
    source: Source, options: ImportOptions, build: Callable[[Path], Awaitable[ModelMetadata]], limit_bytes: int | None
) -> tuple[ModelMetadata, Path, Lease]:
    """Returns a model's metadata, its folder in the cache, and a lease that keeps the folder from being pruned.

    `build` imports the model into an empty folder, and is called only if the cache has no sound entry.
    """
    for _ in range(_MOST_ATTEMPTS):
        hashed = await asyncio.to_thread(_fingerprint, source, options)
        entry = cache_folder().absolute() / "models" / hashed.key
        checked_build = functools.partial(_build_unchanged, source, options, hashed, build)
        try:
            return await _entry(source, entry, checked_build, limit_bytes)
        except _SourceChanged:
            log.info("%s changed while it was being imported, so that import is discarded", source.path)
    raise UserError(
        f"{source.path} changed during each of {_MOST_ATTEMPTS} imports; "
        "write it under another name, and rename it when it is complete"
    )


async def _build_unchanged(
    source: Source,
    options: ImportOptions,
    hashed: _Fingerprint,
    build: Callable[[Path], Awaitable[ModelMetadata]],
    folder: Path,
) -> ModelMetadata:
    """Runs `build`, and discards its result or its refusal if the model's files changed after they were hashed."""
    try:
        metadata = await build(folder)
    except UserError as error:
        if await asyncio.to_thread(_fingerprint, source, options) != hashed:
            raise _SourceChanged from error
        raise
    if await asyncio.to_thread(_fingerprint, source, options) != hashed:
        raise _SourceChanged
    return metadata


async def _entry(
    source: Source, entry: Path, build: Callable[[Path], Awaitable[ModelMetadata]], limit_bytes: int | None
) -> tuple[ModelMetadata, Path, Lease]:
    lease = Lease(entry)
    # A sound entry is read without the lock, so a cache baked into a read-only image works.
    if metadata := await asyncio.to_thread(_read, entry, lease):
        return metadata, entry, lease
    while True:
        try:
            metadata = await _built(source, entry, lease, build)
            if limit_bytes is not None:
                await asyncio.to_thread(keep_within, limit_bytes)
            return metadata, entry, lease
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


async def _built(
    source: Source, entry: Path, lease: Lease, build: Callable[[Path], Awaitable[ModelMetadata]]
) -> ModelMetadata:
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


async def _rebuild(
    source: Source, entry: Path, lease: Lease, build: Callable[[Path], Awaitable[ModelMetadata]]
) -> ModelMetadata:
    if entry.exists():
        log.warning("The cache entry %s is damaged, and will be rebuilt", entry)
    partial = entry.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        metadata = await build(partial)
        (partial / ABOUT).write_text(json.dumps({"source": str(source.path)}))
        await asyncio.to_thread(_seal, partial, metadata)
        shutil.rmtree(entry, ignore_errors=True)
        partial.rename(entry)
        lease.renew()
    except CacheFull as error:
        raise OSError(errno.ENOSPC, str(error)) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return metadata


def _seal(folder: Path, metadata: ModelMetadata) -> None:
    values = json.dumps(dataclasses.asdict(metadata))
    (folder / "metadata.json").write_text(values)
    (folder / MANIFEST).write_text(json.dumps({path.name: digest(path) for path in folder.iterdir()}))


def _read(entry: Path, lease: Lease) -> ModelMetadata | None:
    if not lease.renew():
        return None
    try:
        manifest = json.loads((entry / MANIFEST).read_text())
        if "metadata.json" in manifest and all(digest(entry / name) == known for name, known in manifest.items()):
            return ModelMetadata(**json.loads((entry / "metadata.json").read_text()))
    except (OSError, ValueError, TypeError, AttributeError):
        pass
    lease.release()
    return None
