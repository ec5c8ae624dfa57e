"""The launches of a product in the CPU's family, and the packing of its weights."""

from dataclasses import replace

import numpy as np

from tripod_backends.graph.ir import Array
from tripod_backends.graph.steps import Map
from tripod_backends.graph.views import Storage, View
from tripod_backends.opencl.launch import Defines, Launch, Traits, ceil_div, each_item, places, whole
from tripod_backends.opencl.product import Product
from tripod_backends.opencl.simple import map_launch
from tripod_backends.opencl.variants import VectorTile

# What stays in one core's own cache beside the data streaming through it.
_CACHED_BYTES = 300 << 10


def vector_launches(product: Product, tile: VectorTile, traits: Traits) -> list[Launch]:
    if product.x.is_plain:
        return [_launch(product, tile, traits)]
    # The kernel reads x one value at a time and many times over, so it is widened once beforehand.
    x, wide = product.x, Storage(product.x.storage.size)
    widening = Map(layer=product.layer, x=replace(whole(x.storage, x.zero), scale=x.scale), y=whole(wide))
    widened = replace(product, x=replace(x, storage=wide, scale=1.0, zero=0))
    return [map_launch(widening, traits), _launch(widened, tile, traits)]


def _weights(product: Product, tile: VectorTile) -> tuple[Storage, Defines]:
    make, groups, steps, columns = product.weights, product.groups, product.steps, product.columns
    if isinstance(make, View):
        return make.storage, {**places(W=make), "W_GROUP": make.strides[0], "W_ROW": make.strides[1], "W_BLOCK": 0}
    starts = [min(start, columns - tile.columns) for start in range(0, columns, tile.columns)]

    def panels() -> Array:
        matrix, packed = make(), np.empty((groups, len(starts), steps, tile.columns), product.held_as)
        for block, start in enumerate(starts):
            packed[:, block] = matrix[:, :, start : start + tile.columns]
        return packed

    panel = steps * tile.columns
    storage = Storage(groups * len(starts) * panel, panels, product.held_as)
    layout = {"W_GROUP": len(starts) * panel, "W_ROW": tile.columns, "W_BLOCK": panel}
    return storage, {**places(W=whole(storage, product.weight_zero)), **layout}


def _launch(product: Product, tile: VectorTile, traits: Traits) -> Launch:
    weights, weight_defines = _weights(product, tile)
    x, window, size_bytes = product.x.storage, product.window, weights.size_bytes
    outside = size_bytes > _CACHED_BYTES and product.groups * window.pixels * product.depth < size_bytes
    by_column = [each for each in (product.bias, product.factors) if each is not None]
    return Launch(
        layer=product.layer,
        file="product_vector",
        kernel="product_vector",
        defines={
            **product.defines,
            **weight_defines,
            "PAIRS": product.pairs,
            "ROWS": tile.rows,
            "VECTORS": tile.vectors,
            "WIDTH": tile.width,
            "WEIGHTS_OUTSIDE": outside,
            "PREFETCH": outside and weights.fill is not None and traits.is_cpu,
        },
        # An argument that the kernel will not read still has to be some buffer.
        arguments=[
            x,
            weights,
            Storage.holding(np.concatenate(by_column)) if by_column else x,
            product.residual.storage if product.residual else x,
            Storage.holding(np.zeros(product.depth)) if window.padded else x,
            product.y.storage,
        ],
        work_items=each_item(
            product.groups * ceil_div(product.columns, tile.columns) * ceil_div(window.pixels, tile.rows)
        ),
        group_size=traits.heavy_group,
        flops=product.flops,
    )
