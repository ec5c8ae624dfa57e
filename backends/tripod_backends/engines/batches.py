"""Batch handling that every engine shares."""

from collections.abc import Callable

import numpy as np

from tripod_backends.errors import InferenceFailed, UnsupportedModel
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.seam import Adapter


def check_batch(model: Model, batch: Batch, max_batch: int) -> None:
    expected = model.input.pixel_shape(len(batch)) if batch.dtype == np.uint8 else model.input.shape(len(batch))
    if batch.shape != expected or batch.dtype not in (np.uint8, np.float32) or not 1 <= len(batch) <= max_batch:
        raise InferenceFailed(
            f"{model.name} takes 1 to {max_batch} uint8 or float32 images of shape {list(expected[1:])}, "
            f"not {batch.dtype} {list(batch.shape)}"
        )


def check_precision(model: Model, adapter: Adapter) -> None:
    if model.precision != "fp32" and model.precision not in adapter.precisions():
        raise UnsupportedModel(
            f"{adapter.device.id} cannot run {model.name} at {model.precision}; use --precision fp32"
        )


def padded(batch: Batch, size: int) -> Batch:
    """Returns the batch, lengthened to a multiple of `size` with copies of its first image."""
    missing = -len(batch) % size
    return np.concatenate([batch, np.repeat(batch[:1], missing, axis=0)]) if missing else batch


def in_fixed_batches(run: Callable[[Batch], Scores], batch: Batch, size: int | None) -> Scores:
    """Run a model that takes exactly `size` images, or any number if that is None."""
    if size is None:
        return run(batch)
    whole = padded(batch, size)
    return np.concatenate([run(whole[start : start + size]) for start in range(0, len(whole), size)])[: len(batch)]
