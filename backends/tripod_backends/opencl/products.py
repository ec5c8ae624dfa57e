"""The launches for a convolution or matrix product, given its variant."""

import itertools

from tripod_backends.graph.steps import Conv, MatMul, Step
from tripod_backends.graph.views import Storage
from tripod_backends.opencl.launch import Launch, Traits
from tripod_backends.opencl.pairs import paired_launches
from tripod_backends.opencl.product import Product, from_conv, from_matmul, within_buffer
from tripod_backends.opencl.sparse import sparse_launches
from tripod_backends.opencl.tiled import tiled_launches
from tripod_backends.opencl.variants import SparseTile, Variant, VectorTile, takes_dots
from tripod_backends.opencl.vector import vector_launches
from tripod_backends.opencl.winograd import winograd_launches

# Every GPU tile cuts a large layer alike, so that their plans can share its weights.
_GPU_CUT = 64

Held = dict[tuple[int, int], Storage]
"""One step's packed weights, by Winograd's tile and the piece of the layer."""


def product_launches(step: Step, variant: Variant, traits: Traits, held: Held) -> list[Launch]:
    tile, pieces = variant.tile, itertools.count()
    if isinstance(tile, SparseTile):
        assert isinstance(step, Conv)
        return sparse_launches(step, tile, traits)

    def multiply(product: Product) -> list[Launch]:
        if isinstance(tile, VectorTile):
            return (paired_launches if tile.paired else vector_launches)(product, tile, traits)
        key, dots = (variant.winograd, next(pieces)), takes_dots(step, traits)
        return tiled_launches(product, tile, variant.parts, traits, lambda own: held.setdefault(key, own), dots=dots)

    if isinstance(step, MatMul):
        return multiply(from_matmul(step))
    assert isinstance(step, Conv)
    if variant.winograd:
        return winograd_launches(step, variant.winograd, traits, multiply)
    cut = tile.columns if isinstance(tile, VectorTile) else _GPU_CUT
    return [launch for piece in within_buffer(from_conv(step), cut, traits.buffer_bytes) for launch in multiply(piece)]
