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

# Up to two thirds of a core's first cache, which is 48 KiB on most with AVX-512 and 32 KiB on most others.
_CHUNK_BYTES = {16: 32 << 10, 8: 16 << 10, 4: 20 << 10}
_MOST_IN_A_BAND = 49
_LINE_FLOATS = 16


def sparse_launches(step: Conv, tile: SparseTile, traits: Traits) -> list[Launch]:
    (columns, depth), steps = step.weights.shape[:2], step.weights[0].size
    tiles, blocks = ceil_div(step.window.pixels, tile.rows), ceil_div(columns, tile.columns)
    chunks = ceil_div(4 * steps * tile.columns, _CHUNK_BYTES[tile.width])
    chunk = 4 * ceil_div(steps, 4 * chunks)
    # The spare line holds the length and the end.
    lists = View.new((ceil_div(steps, chunk) * tiles, chunk * (tile.rows + 1) + _LINE_FLOATS))
    shape = {
        **window_defines(step.window),
        "ROWS": tile.rows,
        "DEPTH": depth,
        "CHUNK": chunk,
        "LIST": lists.strides[0],
        "BLOCK": tile.columns,
    }
    most = max(1, min(_MOST_IN_A_BAND, traits.local_bytes // (4 * tile.rows * tile.columns)))
    bands = max(ceil_div(tiles, most), ceil_div(2 * traits.compute_units, blocks))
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
        defines={**shape, **places(X=step.x, Y=lists), "WIDTH": 4},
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
            "WEIGHTS_OUTSIDE": step.weights.size > lists.size,
        },
        arguments=[
            lists.storage,
            Storage(blocks * steps * tile.columns, panels),
            Storage.holding(step.bias),
            (step.residual or lists).storage,
            step.y.storage,
        ],
        work_items=each_item(blocks * ceil_div(tiles, band)),
        group_size=traits.heavy_group,
        flops=2 * step.weights.size * step.window.pixels,
    )
    return [listing, product]
