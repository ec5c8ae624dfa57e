"""The launches of a product in the GPUs' family, and the packing of its weights."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tripod_backends.graph.ir import NO_ACTIVATION, Array
from tripod_backends.graph.views import Storage, View
from tripod_backends.opencl.launch import Defines, Launch, Traits, aligned, ceil_div, each_item, places, whole
from tripod_backends.opencl.product import Product
from tripod_backends.opencl.tiles import GroupTile, Work

Share = Callable[[Storage], Storage]
"""Gives the copy of these weights that another plan has already, or else themselves. No tile changes their layout."""


def tiled_launches(
    product: Product, tile: GroupTile, parts: int, traits: Traits, share: Share, *, dots: bool = False
) -> list[Launch]:
    if dots:
        product = _for_dots(product)
    if parts == 1:
        return [_multiplying(product, tile, 1, traits, share, dots)]
    pixels, columns = product.window.pixels, _padded(product.columns)
    sums = View.new((parts * product.groups * pixels * columns,))
    unfinished = replace(product, bias=None, factors=None, residual=None, activation=NO_ACTIVATION)
    unfinished = replace(unfinished, y=sums, y_pixel=columns, y_group=pixels * columns)
    joining = Launch(
        layer=product.layer,
        file="sum_parts",
        kernel="sum_parts",
        defines={**product.result_defines, "WIDTH": 4, "PARTS": parts, "ALIGNED": _stores_quads(product)},
        arguments=[sums.storage, *_result_arguments(product, sums.storage)],
        work_items=each_item(sums.size // (4 * parts)),
        group_size=traits.light_group,
    )
    return [_multiplying(unfinished, tile, parts, traits, share, dots), joining]


def _padded(columns: int) -> int:
    return ceil_div(columns, 4) * 4


def _for_dots(product: Product) -> Product:
    """Adapts a product to a kernel that sums bytes times bytes.

    The scale of x goes into the factors, and its zero point into the bias.
    """
    assert callable(product.weights) and product.factors is not None and product.bias is not None
    factors = product.factors.astype(np.float64) * product.x.scale
    totals = product.weights().sum(axis=1, dtype=np.float64).reshape(-1)
    return replace(product, factors=factors, bias=product.bias - product.x.zero * totals * factors)


def _stores_quads(product: Product) -> bool:
    between_groups = product.y_group if product.groups > 1 else 0
    return aligned(4, [product.y, product.residual], product.columns, product.y_pixel, between_groups)


def _result_arguments(product: Product, unread: Storage) -> list[Storage]:
    """Returns the bias, residual and output buffers. `unread` stands in for any that the kernel does not read."""
    by_column = [each.reshape(product.groups, -1) for each in (product.bias, product.factors) if each is not None]
    padding = (0, 0), (0, -product.columns % 4)
    bias = Storage.holding(np.pad(np.concatenate(by_column), padding)) if by_column else unread
    return [bias, product.residual.storage if product.residual else unread, product.y.storage]


def _weights(product: Product, share: Share, dots: bool) -> tuple[Storage, Defines]:
    make, groups, steps, columns = product.weights, product.groups, product.steps, _padded(product.columns)
    if isinstance(make, View):
        layout = {"W_GROUP": make.strides[0], "W_ROW": make.strides[1], "W_STEPS": steps}
        return make.storage, {
            **places(W=make),
            **layout,
            "W_ALIGNED": aligned(4, [make], product.columns, *make.strides[:2]),
        }
    # Dot products need a last row of zeros, for the steps by which a slice overshoots.
    rows = steps // 4 + 1 if dots else steps

    def packed() -> Array:
        matrix = np.zeros((groups, 4 * rows if dots else rows, columns), product.held_as)
        matrix[:, :steps, : product.columns] = make()
        return matrix.reshape(groups, rows, 4, columns).transpose(0, 1, 3, 2) if dots else matrix

    storage = share(Storage(groups * rows * columns * (4 if dots else 1), packed, product.held_as))
    layout = {"W_GROUP": rows * columns, "W_ROW": columns, "W_STEPS": rows, "W_ALIGNED": True}
    return storage, {**places(W=whole(storage, product.weight_zero)), **layout}


def _multiplying(product: Product, tile: GroupTile, parts: int, traits: Traits, share: Share, dots: bool) -> Launch:
    weights, weight_defines = _weights(product, share, dots)
    x, unit = product.x, 4 if dots else 1
    between_groups = product.x_group if product.groups > 1 else 0
    defines = {
        **product.defines,
        **weight_defines,
        "WIDTH": 4,
        "LANES_DOWN": tile.lanes_down,
        "LANES_ACROSS": tile.lanes_across,
        "ROWS": tile.rows_each,
        "VECTORS": tile.vectors,
        "SLICE": tile.slice,
        "PARTS": parts,
        "X_ALIGNED": aligned(4 * unit, [x], product.depth, product.x_pixel, between_groups),
        "ALIGNED": parts > 1 or _stores_quads(product),
        "SUB_GROUPS": tile.kernel == "shuffled" and traits.sub_groups == "intel",
        "HALF_ARITHMETIC": traits.half_arithmetic and product.held_as == "float16" and x.storage.element != "int8",
    }
    if dots:
        defines |= {name: int(defines[name]) // 4 for name in ("DEPTH", "X_PIXEL", "X_GROUP", "X_OFFSET", "X_ITEM")}
        defines |= {"DOT": f"DOT_{traits.dot.upper()}", "X_TYPE": "int", "W_TYPE": "int"}
    work = Work(
        groups=product.groups,
        rows=product.window.pixels,
        columns=product.columns,
        steps=product.steps,
        items=1,
        shares_weights=not weights.item_stride,
    )
    return Launch(
        layer=product.layer,
        file=f"product_{tile.kernel}",
        kernel=f"product_{tile.kernel}",
        defines=defines,
        arguments=[x.storage, weights, *_result_arguments(product, x.storage)],
        work_items=lambda items: replace(work, items=items).work_groups(tile, parts) * tile.work_items,
        group_size=tile.work_items,
        flops=product.flops,
    )
