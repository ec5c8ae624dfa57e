"""A product by Winograd's inner-product algorithm, for processors whose adders are idle during multiply-adds.

For two channels, x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1. The last two terms are summed once for each row
and each column, so two additions and one multiply-add do the work of two multiply-adds. With two thirds of the
channels in such pairs, the adders and the multipliers are equally busy.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from tripod_backends.graph.ir import Array
from tripod_backends.graph.views import Storage, View
from tripod_backends.opencl.launch import Launch, Traits, each_item, places
from tripod_backends.opencl.product import Product
from tripod_backends.opencl.variants import VectorTile
from tripod_backends.opencl.vector import vector_launches

# A row is followed by two values, in a cache line of their own.
_ROW_TAIL = 16


def paired_launches(product: Product, tile: VectorTile, traits: Traits) -> list[Launch]:
    """Returns the launch that balances the input, followed by those of the product."""
    make, groups, depth, rows = product.weights, product.groups, product.depth, product.window.pixels
    assert not isinstance(make, View)
    pairs = depth // (3 * traits.vector_width) * traits.vector_width
    balanced = View.new((groups, rows, depth + _ROW_TAIL))

    @cache
    def factors() -> Array:
        return channel_factors(make(), pairs)

    balancing = Launch(
        layer=product.layer,
        file="balance",
        kernel="balance",
        defines={
            **places(X=product.x, Y=balanced),
            "WIDTH": traits.vector_width,
            "GROUPS": groups,
            "PIXELS": rows,
            "DEPTH": depth,
            "PAIRS": pairs,
            "X_GROUP": product.x_group,
            "X_PIXEL": product.x_pixel,
            "Y_PIXEL": balanced.strides[1],
        },
        arguments=[product.x.storage, Storage(groups * depth, factors), balanced.storage],
        work_items=each_item(groups * rows),
        group_size=traits.heavy_group,
    )
    paired = replace(
        product,
        x=balanced,
        x_group=balanced.strides[0],
        x_pixel=balanced.strides[1],
        pairs=pairs,
        weights=lambda: paired_weights(make(), factors(), pairs),
    )
    return [balancing, *vector_launches(paired, tile, traits)]


def channel_factors(weights: Array, pairs: int) -> Array:
    """Returns the factor that moves from each channel's weights to its inputs.

    An input's size then shows how much it matters. Every other pair also changes one sign, since the products of inputs
    that are all positive would otherwise pile up.
    """
    factors: Array = np.sqrt(np.einsum("gkc,gkc->gk", weights, weights) / weights.shape[2])
    factors[:, 1:pairs:2] *= -1
    return factors


def paired_weights(weights: Array, factors: Array, pairs: int) -> Array:
    """Packs weights as [group][step][column].

    Each column has its size, the sum of its own pairs, and then its weights in the kernel's order.
    """
    groups, depth, columns = weights.shape
    order = np.concatenate([np.arange(3 * pairs).reshape(3, pairs).T.ravel(), np.arange(3 * pairs, depth)])
    packed = np.empty((groups, depth + 2, columns), np.float32)
    unit = packed[:, 2:]
    np.multiply(weights[:, order], _inverse(factors)[:, order, None], out=unit)
    packed[:, 0] = np.sqrt(np.einsum("gkc,gkc->gc", unit, unit) / depth)
    unit *= _inverse(packed[:, :1])
    packed[:, 1] = np.einsum("gkc,gkc->gc", unit[:, 0 : 3 * pairs : 3], unit[:, 1 : 3 * pairs : 3], dtype=np.float64)
    return packed


def _inverse(values: Array) -> Array:
    """Returns 1 / values, with zero for a dead channel or column."""
    inverse: Array = np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > 1e-30)
    return inverse
