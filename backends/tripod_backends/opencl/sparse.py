"""The two launches of a convolution that skips zeros."""

import numpy as np

from tripod_backends.graph.ir import Array
from tripod_backends.graph.steps import Conv
from tripod_backends.graph.views import Storage, View
from tripod_backends.opencl.launch import (
    Launch,
    Traits,
    activation_defines,
    ceil_div,
    each_item,
    places,
    window_defines,
)
from tripod_backends.opencl.variants import SparseTile

# The lists that stay in one core's own cache beside a panel of weights, counted at their longest.
_BAND_BYTES = 200 << 10
_LINE_FLOATS = 16


def sparse_launches(step: Conv, tile: SparseTile, traits: Traits) -> list[Launch]:
    (columns, depth), steps = step.weights.shape[:2], step.weights[0].size
    tiles, blocks = ceil_div(step.window.pixels, tile.rows), ceil_div(columns, tile.columns)
    lists = View.new((tiles, steps * (tile.rows + 1) + _LINE_FLOATS))  # The spare line holds the length and the end.
    shape = {**window_defines(step.window), "LIST": lists.strides[0], "BLOCK": tile.columns}
    # Each band reads all the weights again, so there are several only where the lists outweigh them.
    bands = ceil_div(4 * lists.size, _BAND_BYTES) if lists.size > 1.5 * step.weights.size else 1
    band = ceil_div(tiles, bands)

    def panels() -> Array:
        matrix = step.weights.transpose(2, 3, 1, 0).reshape(steps, columns)
        packed = np.zeros((blocks, steps, tile.columns), np.float32)
        for panel, start in zip(packed, range(0, columns, tile.columns), strict=True):
            panel[:, : columns - start] = matrix[:, start : start + tile.columns]
        return packed

    listing = Launch(
        layer=step.layer,
        file="product_sparse",
        kernel="list_nonzero",
        defines={**shape, **places(X=step.x, Y=lists), "DEPTH": depth, "WIDTH": 4},
        arguments=[step.x.storage, Storage.holding(np.zeros(depth)), lists.storage],
        work_items=each_item(tiles),
        group_size=traits.heavy_group,
    )
    product = Launch(
        layer=step.layer,
        file="product_sparse",
        kernel="product_sparse",
        defines={
            **shape,
            **places(X=lists, Y=step.y, R=step.residual),
            **activation_defines(step.activation),
            "COLUMNS": columns,
            "WIDTH": tile.width,
            "PANEL": steps * tile.columns,
            "BAND": band,
            "RESIDUAL": step.residual is not None,
            "PREFETCH": traits.is_cpu,
            # Enough for a tile to fetch its share even if its list keeps only one entry in five.
            "AHEAD": min(_LINE_FLOATS, ceil_div(10 * tile.columns, band)),
        },
        arguments=[
            lists.storage,
            Storage(blocks * steps * tile.columns, panels),
            Storage.holding(step.bias),
            (step.residual or lists).storage,
            step.y.storage,
        ],
        work_items=each_item(blocks * ceil_div(tiles, band) * band),
        group_size=traits.heavy_group,
        flops=2 * step.weights.size * step.window.pixels,
    )
    return [listing, product]
