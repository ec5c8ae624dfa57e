"""Checks of a host that open no device. Each yields the problems that it finds, with their remedies."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path


def wheels(installed: Collection[str]) -> Iterator[str]:
    if {"onnxruntime", "onnxruntime-gpu"} <= set(installed):
        yield (
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other; "
            "run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )


def cache(folder: Path) -> Iterator[str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        yield f"the cache {folder} cannot be written ({error.strerror}); set TRIPOD_CACHE_DIR to a writable folder"


def opencl_drivers(root: Path, environment: Mapping[str, str], *, has_opencl_gpu: bool) -> Iterator[str]:
    """Yield the reasons why a GPU in this Linux host may be missing from the OpenCL devices."""
    nodes = [*sorted((root / "dev/dri").glob("renderD*")), *(root / "dev").glob("kfd")]
    for node in nodes:
        if not os.access(node, os.R_OK | os.W_OK):
            yield (
                f"this user may not open {node}; run: sudo usermod -aG render $USER and log in again, "
                f"or start the container with --group-add {node.stat().st_gid}"
            )
    if has_opencl_gpu:
        return
    vendors = Path(environment.get("OCL_ICD_VENDORS") or root / "etc/OpenCL/vendors")
    drivers = [path.name.lower() for path in vendors.glob("*.icd")]
    if (root / "dev/nvidiactl").exists() and not any("nvidia" in name for name in drivers):
        yield f"NVIDIA's OpenCL driver has no ICD file; run: echo libnvidia-opencl.so.1 > {vendors}/nvidia.icd"
    elif nodes and any("rusticl" in name for name in drivers) and not environment.get("RUSTICL_ENABLE"):
        yield "Mesa's Rusticl is installed but not enabled; set RUSTICL_ENABLE=radeonsi for AMD, or iris for Intel"
    elif nodes and all("pocl" in name for name in drivers):
        yield f"there is a GPU but {vendors} has no ICD file for it; install intel-opencl-icd, mesa-opencl-icd or ROCm"
