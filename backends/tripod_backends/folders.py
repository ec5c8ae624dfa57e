"""Where Tripod keeps what it can rebuild."""

import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    if named := os.environ.get("TRIPOD_CACHE_DIR"):
        return Path(named)
    # A container's user may have no home. Whatever then writes there fails, and names the remedy.
    if os.path.expanduser("~") == "~" and not os.environ.get("XDG_CACHE_HOME"):
        return Path("/nonexistent/.cache/tripod")
    return Path(platformdirs.user_cache_dir("tripod", appauthor=False))


def move_driver_caches() -> None:
    """For a process that is about to load a driver. The home folder, where they keep kernels, may be read-only."""
    if os.environ.get("TRIPOD_CACHE_DIR"):
        with suppress(OSError):  # A cache that was baked into an image is read-only itself.
            (folder := cache_folder().absolute() / "drivers").mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            os.environ["XDG_CACHE_HOME"] = str(folder)  # pyopencl, PoCL, Mesa, and Intel's and AMD's runtimes
            os.environ.setdefault("CUDA_CACHE_PATH", str(folder / "nvidia"))


def write_whole(path: Path, content: bytes) -> None:
    """Write a file so that no reader ever sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}.partial")
    partial.write_bytes(content)
    partial.replace(path)
