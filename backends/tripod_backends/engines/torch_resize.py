"""Turns, resizes and crops a batch of images of different sizes, in a fixed number of torch operations.

The filters are Pillow's. As in the CPU's decoders, they go across and then down, with rounding after each pass. A pass
is one `embedding_bag`, which computes weighted sums of a table's rows. A table's rows must be equally long, so for the
first pass every image is cut into strips of equal height, and each column of a strip becomes a row of the table. No
image is padded to the size of another, so one large photo does not multiply the memory that its batch takes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tripod_backends.jpegs import JpegGeometry

_STRIP_ROWS = 32
_COLOURS = 3
_DOWN, _ACROSS = 0, 1
# For each EXIF orientation: whether rows and columns swap, and whether the rows and the columns then run backwards.
_TURNS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _catmull_rom(distance: Tensor) -> Tensor:
    near = (1.5 * distance - 2.5) * distance.square() + 1
    far = 0.5 * (1 - distance) * (2 - distance).clamp(min=0).square()
    return torch.where(distance < 1, near, far)


# Each filter's radius in pixels, and its weight as a function of distance.
_FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {"bilinear": (1, _triangle), "bicubic": (2, _catmull_rom)}


@dataclass(frozen=True, slots=True, kw_only=True)
class _Windows:
    """The part of each upright image that its crop is computed from. The arrays are [images] or [images, axes]."""

    origin: NDArray[np.int64]
    """Where the window's first red value is, when all the stored images are laid end to end."""
    colour_step: NDArray[np.int64]
    steps: NDArray[np.int64]
    size: NDArray[np.int64]
    scale: NDArray[np.float64]
    """The window's pixels for each pixel of the crop."""
    centre: NDArray[np.float64]
    """The centre of the crop's first pixel, in the window's coordinates."""


def resized(images: Sequence[Tensor], geometries: Sequence[JpegGeometry], height: int, width: int) -> Tensor:
    """Returns uint8 crops as [images, height, width, 3], on the images' device.

    Each image is uint8 [3, rows, columns] as it is stored. All use one interpolation, and together they hold under
    2**31 values. Nothing is read back from the device.
    """
    device, interpolation = images[0].device, geometries[0].interpolation
    windows = _windows(geometries, (height, width), _FILTERS[interpolation][0])
    strip_counts = -(-windows.size[:, _DOWN] // _STRIP_ROWS)
    owners = np.repeat(np.arange(len(images)), strip_counts)
    strip_owners, first_columns = _uploaded([owners, _starts(windows.size[owners, _ACROSS])], np.int32, device)
    (first_rows,) = _uploaded([_STRIP_ROWS * _starts(strip_counts)], np.int32, device)

    places, weights = (each[strip_owners] for each in _taps(windows, _ACROSS, width, interpolation, device))
    table = _strip_columns(images, windows, owners).float()
    table = _filtered(table, places + first_columns[:, None, None], weights)
    table = table.view(-1, width, _STRIP_ROWS, _COLOURS).transpose(1, 2).reshape(-1, width * _COLOURS)

    places, weights = _taps(windows, _DOWN, height, interpolation, device)
    crops = _filtered(table, places + first_rows[:, None, None], weights)
    return crops.to(torch.uint8).view(-1, height, width, _COLOURS)


def _windows(geometries: Sequence[JpegGeometry], crop: tuple[int, int], radius: int) -> _Windows:
    listed = np.array([(*each.stored, *each.scaled, *each.corner, *_TURNS[each.orientation]) for each in geometries])
    stored, scaled, corner, swaps, backwards = np.split(listed, [2, 4, 6, 7], axis=1)
    area, steps = stored.prod(axis=1), np.stack([stored[:, 1], np.ones_like(stored[:, 1])], axis=1)
    upright, steps = np.where(swaps, stored[:, ::-1], stored), np.where(swaps, steps[:, ::-1], steps)
    scale = upright / scaled
    centre, support = (corner + 0.5) * scale, radius * np.maximum(scale, 1)
    first = np.maximum(np.floor(centre - support + 0.5), 0).astype(np.int64)
    end = np.minimum(np.floor(centre + (np.array(crop) - 1) * scale + support + 0.5), upright).astype(np.int64)
    return _Windows(
        origin=_COLOURS * _starts(area) + (np.where(backwards, upright - 1 - first, first) * steps).sum(axis=1),
        colour_step=area,
        steps=np.where(backwards, -steps, steps),
        size=end - first,
        scale=scale,
        centre=centre - first,
    )


def _strip_columns(images: Sequence[Tensor], windows: _Windows, owners: NDArray[np.int64]) -> Tensor:
    """Gathers every column of every strip as one row of pixels. `owners` has each strip's image, in order."""
    device, (rows, columns), (row_step, column_step) = images[0].device, windows.size[owners].T, windows.steps[owners].T
    top = _STRIP_ROWS * (np.arange(len(owners)) - np.searchsorted(owners, owners))
    listed = windows.origin[owners] + top * row_step, rows - 1 - top, row_step, column_step, windows.colour_step[owners]
    origins, last_rows, row_steps, column_steps, colour_steps, widths, firsts = _uploaded(
        [*listed, columns, _starts(columns)], np.int32, device
    )
    # An image's last strip is filled by repeating its last row.
    down = torch.minimum(_numbers(_STRIP_ROWS, device), last_rows[:, None]) * row_steps[:, None] + origins[:, None]
    left_edges = (down[:, :, None] + colour_steps[:, None, None] * _numbers(_COLOURS, device)).flatten(1)
    strips = torch.repeat_interleave(widths, output_size=int(columns.sum()))
    across = (_numbers(len(strips), device) - firsts[strips]) * column_steps[strips]
    addresses = left_edges.index_select(0, strips).add_(across[:, None])
    return torch.cat([each.reshape(-1) for each in images]).index_select(0, addresses.view(-1)).view(addresses.shape)


def _taps(
    windows: _Windows, axis: int, outputs: int, interpolation: str, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the window's pixels that each output reads along an axis, and their weights: [images, outputs, taps]."""
    radius, weight_at = _FILTERS[interpolation]
    widening = np.maximum(windows.scale[:, axis], 1)
    listed = [windows.centre[:, axis], windows.scale[:, axis], widening]
    centres, scales, widenings = _uploaded(listed, np.float32, device)[:, :, None, None]
    (lasts,) = _uploaded([windows.size[:, axis] - 1], np.int32, device)[:, :, None, None]
    centres = centres + scales * _numbers(outputs, device)[:, None]
    wanted = (centres - radius * widenings + 0.5).floor() + _numbers(math.ceil(2 * radius * widening.max()), device)
    places = torch.minimum(wanted.int().clamp(min=0), lasts)
    weights = weight_at(((wanted + 0.5 - centres) / widenings).abs()) * (places == wanted)
    return places, weights / weights.sum(2, keepdim=True)


def _filtered(table: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    sums = torch.nn.functional.embedding_bag(
        places.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1)
    )
    return sums.round_().clamp_(0, 255)


def _starts(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.cumsum(lengths) - lengths


def _numbers(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)


def _uploaded(rows: Sequence[NDArray[Any]], dtype: type[np.generic], device: torch.device) -> Tensor:
    """Uploads rows without waiting for the stream. CUDA has read pageable memory by the time the call returns."""
    return torch.from_numpy(np.array(rows, dtype)).to(device, non_blocking=True)
