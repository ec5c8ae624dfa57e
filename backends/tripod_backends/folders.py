"""Where Tripod keeps what it can rebuild."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("TRIPOD_CACHE_DIR") or platformdirs.user_cache_dir("tripod", appauthor=False))
