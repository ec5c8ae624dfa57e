"""What autotuning has found out about one model on one device, and how the cache keeps that for the next start."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from importlib import metadata
from pathlib import Path

from tripod.worker.messages import Results
from tripod_backends import Device, Model
from tripod_backends.toolkit import cache_folder, host, write_whole

_FORMAT = 1
# A new release of any of these can change which engine is the fastest, or mend one that crashed.
_PACKAGES = ("tripod-server", "onnxruntime", "onnxruntime-gpu", "openvino", "torch", "pocl-binary-distribution")


def path_for(model: Model, device: Device) -> Path:
    """Returns the file that caches a model's results on a device.

    Its name depends on everything that could change the winner, so a result is never used in the wrong place.
    """
    files = [path for path in (model.onnx_path, model.torch and model.torch.path) if path]
    key = (
        _FORMAT,
        [*_stamps(files), model.input, model.precision, model.engine],
        [device.backend, device.name, host.processor_name(), host.processor_flags()],
        [*_versions(), *_stamps(_driver_files())],
    )
    return cache_folder() / "engines" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def read(path: Path) -> Results:
    """Reads cached results. An absent or damaged file gives empty results, so the engines are timed again."""
    with suppress(OSError, ValueError, TypeError):
        found = Results(**json.loads(path.read_bytes()))
        return replace(found, losers=dict(found.losers), barred=dict(found.barred))
    return Results()


def write(path: Path, results: Results) -> str | None:
    """Returns a note for the operator if the results could not be kept."""
    try:
        write_whole(path, json.dumps(asdict(results), indent=1).encode())
    except OSError as error:
        return f"the engines will be timed again at the next start, because the cache cannot be written ({error})"
    return None


def _stamps(paths: list[Path]) -> Iterator[tuple[str, int, int]]:
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            yield str(path.resolve()), status.st_size, status.st_mtime_ns


@cache
def _versions() -> list[tuple[str, str]]:
    found = []
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append((name, metadata.version(name)))
    return found


def _driver_files() -> list[Path]:
    """Returns the files that name the installed OpenCL drivers."""
    place = Path(os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors")
    return sorted(place.glob("*.icd")) or [place]
