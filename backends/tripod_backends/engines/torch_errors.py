"""Translates torch's errors into Tripod's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tripod_backends.errors import BackendError, DeviceLost, OutOfMemory, brief, means_out_of_memory

_CUDA_OUT_OF_MEMORY = 2
# The errors after which CUDA's documentation requires a new process, with ECC (214) and unknown (999) errors.
_CUDA_STICKY = frozenset({214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911, 999})


@contextmanager
def translated(doing: str, otherwise: type[BackendError]) -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        code = getattr(error, "error_code", None)
        if code in _CUDA_STICKY:
            raise DeviceLost(f"CUDA error {code} {doing}: {brief(error)}") from error
        if isinstance(error, torch.OutOfMemoryError) or code == _CUDA_OUT_OF_MEMORY or means_out_of_memory(error):
            raise OutOfMemory(f"torch ran out of memory {doing}; raise --memory-limit or lower --max-batch") from error
        raise otherwise(f"torch failed {doing}: {brief(error)}") from error
