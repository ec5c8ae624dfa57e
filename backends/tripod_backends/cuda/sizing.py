"""Chooses the batch sizes that a card runs, and estimates their memory. Pure functions."""

import math
from collections.abc import Mapping, Sequence

from tripod_backends.model import Model

MOST_DEFAULT_IMAGES = 128
FIRST_TIMED_IMAGES = 8
# A default batch of up to this many may take all the memory that is left. A larger one leaves most to other models.
_MODEST_IMAGES = 16
_DEFAULT_SHARE = 0.25
# A larger batch makes every image in it wait longer, so it has to be this much faster.
_GAIN = 1.05
_LONGEST_DEFAULT_SECONDS = 0.25
# cuDNN's workspaces and allocator rounding come on top of the tensors that are live at the graph's peak.
_ACTIVATION_FACTOR = 3
_WORKSPACE_BYTES = 64 << 20
# Two uploads, the normalised batch and the module's input, each at most float32.
_STAGING_COPIES = 4
# torch's allocator takes memory from the driver in segments of up to 20 MiB.
_SEGMENT_SLACK_BYTES = 64 << 20


def engine_bytes(model: Model, images: int) -> int:
    """Estimates the memory for one copy of the model that runs batches of this size."""
    return model.weight_bytes + _WORKSPACE_BYTES + images * _ACTIVATION_FACTOR * model.activation_bytes_per_image


def staging_bytes(model: Model, images: int) -> int:
    return _SEGMENT_SLACK_BYTES + _STAGING_COPIES * 4 * math.prod(model.input.shape(images))


def needed_bytes(model: Model, images: int) -> int:
    return engine_bytes(model, images) + staging_bytes(model, images)


def default_ceiling(model: Model, free_bytes: int) -> int:
    """Returns the largest batch that is worth timing when the operator has named no size."""
    fixed_bytes = needed_bytes(model, 0)
    roomy = int(_DEFAULT_SHARE * (free_bytes - fixed_bytes) / (needed_bytes(model, 1) - fixed_bytes))
    return min(model.max_batch, max(_MODEST_IMAGES, roomy))


def best_batch(seconds_per_image: Mapping[int, float]) -> int:
    """Returns the smallest batch size that is nearly as fast as the fastest."""
    least = min(seconds_per_image.values())
    return min(images for images, seconds in seconds_per_image.items() if seconds <= _GAIN * least)


def next_batch(seconds_per_image: Mapping[int, float], ceiling: int) -> int | None:
    """Returns the batch size to time next, or None to stop.

    One doubling without gain may be noise, or a size that fits the card badly, so it takes two to end the search.
    """
    last = max(seconds_per_image)
    too_slow = 2 * last * seconds_per_image[last] > _LONGEST_DEFAULT_SECONDS
    return None if too_slow or 2 * last > ceiling or 4 * best_batch(seconds_per_image) <= last else 2 * last


def buckets(max_batch: int) -> list[int]:
    """Returns the batch sizes that torch warms: the powers of two, and the largest."""
    return sorted({max_batch, *(1 << power for power in range(max_batch.bit_length()))})


def compiled_sizes(sizes: Sequence[int]) -> list[int]:
    """Returns the batch sizes to compile, which takes up to a minute each.

    They are the smallest, for an idle server, and the two largest, for a busy one.
    """
    return sorted({min(sizes), *sorted(sizes)[-2:]})


def session_sizes(max_batch: int) -> list[int]:
    """Returns the batch sizes for ONNX Runtime. They are few, since each has its own copy of the weights."""
    return sorted({1, max_batch, *([_MODEST_IMAGES] if max_batch > 2 * _MODEST_IMAGES else [])})
