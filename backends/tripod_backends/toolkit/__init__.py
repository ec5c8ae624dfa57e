"""What Tripod's own service uses besides the adapter interface. It imports no other submodule.

The two ship in one wheel and change together, so these names are not promised to anyone else. Importing this module
loads no runtime; `onnx_files`, `torch_files`, `tflite_files` and `kernels` each load theirs.
"""

from tripod_backends import host
from tripod_backends.budget import size_text
from tripod_backends.errors import brief
from tripod_backends.folders import cache_folder, move_driver_caches, write_whole
from tripod_backends.model import Layout
from tripod_backends.registry import adapter_class, backend_names
from tripod_backends.selection import backend_of, matching
from tripod_backends.timing import run_batches
from tripod_backends.tolerance import differs, relative_difference, tolerance

__all__ = [
    "Layout",
    "adapter_class",
    "backend_names",
    "backend_of",
    "brief",
    "cache_folder",
    "differs",
    "host",
    "matching",
    "move_driver_caches",
    "relative_difference",
    "run_batches",
    "size_text",
    "tolerance",
    "write_whole",
]
