"""Caches a model as ONNX Runtime optimised it for this processor.

Sessions then map its weights into memory, which is quick and lets them share one copy.
"""

import hashlib
import shutil
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import onnxruntime

from tripod_backends import host
from tripod_backends.folders import cache_folder

_FORMAT = 1
_GRAPH, _SEAL = "model.onnx", "seal"


def optimised(source: Path, write: Callable[[Path], object]) -> Path | None:
    """Returns the path of the optimised graph, or None if the cache cannot be written.

    `write` makes the graph if the cache has no sound copy.
    """
    key = _FORMAT, str(source.resolve()), onnxruntime.__version__, host.processor_name(), host.processor_flags()
    # Its name begins with that of the source's folder, which tells the service what to drop it with.
    entry = (
        cache_folder()
        / "optimised"
        / f"{source.parent.name[:32]}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
    )
    with suppress(OSError, ValueError):
        if (entry / _SEAL).read_text() == _seal(source, entry):
            return entry / _GRAPH
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, suffix=".partial") as name:
            (partial := Path(name, "entry")).mkdir()
            write(partial / _GRAPH)
            (partial / _SEAL).write_text(_seal(source, partial))
            # Files are replaced and never rewritten, since another worker may have them mapped.
            shutil.rmtree(entry, ignore_errors=True)
            partial.rename(entry)
    except OSError:
        return None
    return entry / _GRAPH


def _seal(source: Path, folder: Path) -> str:
    """Returns a text that changes with the source, and with any damage to the cache entry."""
    files = [(path, path.stat()) for path in sorted(folder.iterdir()) if path.name != _SEAL]
    checksum = _checksum(tuple((path, s.st_ino, s.st_size, s.st_ctime_ns) for path, s in files))
    status = source.stat()
    return f"{status.st_size} {status.st_mtime_ns} {checksum}"


@lru_cache(1024)
def _checksum(files: tuple[tuple[Path, int, int, int], ...]) -> int:
    """Returns the files' CRC. A worker reads unchanged files only once, however often it loads the model."""
    checksum = 0
    for path, *_ in files:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                checksum = zlib.crc32(piece, checksum)
    return checksum
