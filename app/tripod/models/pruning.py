"""Lists the cache's entries, and prunes those that are not in use when the cache grows too large."""

import errno
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tripod_backends.toolkit import cache_folder, size_text

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
ABOUT = "about.json"
# What a process that was killed while it wrote has left behind is dropped after this long.
_ABANDONED_SECONDS = 86400


def is_full(error: BaseException) -> bool:
    """Returns whether an error means a full disk. Many libraries keep only the system's message, not its code."""
    codes = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
    return getattr(error, "errno", None) in codes or any(os.strerror(code) in str(error) for code in codes)


def _lock(file: IO[bytes], *, shared: bool) -> None:
    """Locks a file, and raises `OSError` if an exclusive lock is refused.

    Windows needs no lock, since it will not move a folder that holds an open file.
    """
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)


class Lease:
    """Keeps every process from pruning one cache entry, until the lease is released or garbage-collected.

    A copy of a lease protects nothing.
    """

    _file: IO[bytes] | None = None

    def __init__(self, entry: Path | None = None) -> None:
        self._entry = entry

    def renew(self) -> bool:
        """Takes the lease again. Returns False if the entry has been pruned meanwhile."""
        if self._entry is None:
            return True
        try:
            self._file = self._file or (self._entry / MANIFEST).open("rb")
        except OSError:
            return False
        with suppress(OSError):  # Some network file systems have no locks.
            _lock(self._file, shared=True)
        self._touch()
        if not (self._entry / MANIFEST).exists():
            self.release()
        return self._file is not None

    def release(self) -> bool:
        """Gives the lease up. Returns whether it was held."""
        file, self._file = self._file, None
        if file:
            self._touch()
            file.close()
        return file is not None

    def _touch(self) -> None:
        with suppress(OSError):  # The cache may be read-only.
            os.utime(str(self._entry))

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Item:
    """One cache entry: an imported model with its optimised copies and vectors, or leftovers of no model."""

    folders: tuple[Path, ...]
    source: str
    size_bytes: int
    used_at: float

    @property
    def in_use(self) -> bool:
        with self.claimed() as free:
            return not free

    @contextmanager
    def claimed(self) -> Iterator[bool]:
        """Yields whether no process holds a lease on this entry. If none does, none can take one inside the block."""
        if self.folders[0].suffix == ".partial":
            yield time.time() - self.used_at > _ABANDONED_SECONDS
            return
        try:
            file = (self.folders[0] / MANIFEST).open("rb")
        except OSError:
            yield True
            return
        with file:
            try:
                _lock(file, shared=False)
            except OSError:
                yield False
                return
            if sys.platform == "win32":
                file.close()
            yield True


def items() -> list[Item]:
    """Returns the cache's entries, the least recently used first."""
    root = cache_folder()
    groups = {entry.name: [entry] for entry in root.glob("models/*") if entry.is_dir()}
    for copy in (*root.glob("optimised/*"), *root.glob("vectors/*")):
        groups.setdefault(copy.name.partition("-")[0], []).append(copy)
    found = []
    for folders in groups.values():
        source = "(left over)"
        with suppress(OSError, ValueError, KeyError, TypeError):
            source = str(json.loads((folders[0] / ABOUT).read_text())["source"])
        with suppress(OSError):  # Another process may be dropping it.
            size_bytes = sum(file.stat().st_size for each in folders for file in each.rglob("*") if file.is_file())
            used_at = folders[0].stat().st_mtime
            found.append(Item(folders=tuple(folders), source=source, size_bytes=size_bytes, used_at=used_at))
    return sorted(found, key=lambda item: item.used_at)


def prune(limit_bytes: int) -> tuple[list[Item], int]:
    """Deletes the least recently used entries until the cache fits the limit.

    Returns the deleted entries, and the bytes that are left.
    """
    found = items()
    dropped, size_bytes = [], sum(item.size_bytes for item in found)
    for item in found:
        if size_bytes <= limit_bytes:
            break
        with item.claimed() as free, suppress(OSError):
            if free:
                # Renamed first, so that no process finds half an entry.
                doomed = item.folders[0].rename(item.folders[0].with_name(f"{os.urandom(8).hex()}.dropped"))
                for folder in (doomed, *item.folders[1:]):
                    shutil.rmtree(folder, ignore_errors=True)
                dropped.append(item)
                size_bytes -= item.size_bytes
    return dropped, size_bytes


def keep_within(limit_bytes: int) -> None:
    dropped, size_bytes = prune(limit_bytes)
    if dropped:
        freed = size_text(sum(item.size_bytes for item in dropped))
        log.info("Dropped %s from the cache, to keep it within --cache-limit", freed)
    elif size_bytes > limit_bytes:
        log.debug("The cache holds %s, which is over --cache-limit, but all of it is in use", size_text(size_bytes))
