"""The folders in which Tripod keeps what it can rebuild."""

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
    """Points the drivers' kernel caches into Tripod's cache, since the home folder may be read-only.

    Call it before the process loads a driver.
    """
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
