"""Launches for convolutions and matrix products, and the packing of their weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tripod_backends.graph.ir import NO_ACTIVATION, Activation, Array
from tripod_backends.graph.steps import Conv, MatMul, Step, Window
from tripod_backends.graph.views import Storage, View
from tripod_backends.opencl.launch import (
    Defines,
    Launch,
    Traits,
    activation_defines,
    ceil_div,
    each_item,
    places,
    window_defines,
)
from tripod_backends.opencl.sparse import sparse_launches
from tripod_backends.opencl.variants import LocalTile, SparseTile, Variant, VectorTile

# What stays in one core's own cache beside the data streaming through it.
_CACHED_BYTES = 300 << 10

_WINOGRAD_FILTERS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Product:
    """One launch's arithmetic, in the terms of `product_vector.cl`. Constant `weights` make [group][step][column]."""

    layer: str
    window: Window
    groups: int
    depth: int
    columns: int
    x: View
    x_pixel: int
    x_group: int
    y: View
    y_pixel: int
    y_group: int
    weights: View | Callable[[], Array]
    flops: int
    bias: Array | None = None
    residual: View | None = None
    activation: Activation = NO_ACTIVATION

    @property
    def steps(self) -> int:
        return math.prod(self.window.kernel) * self.depth


def product_launches(step: Step, variant: Variant, traits: Traits) -> list[Launch]:
    tile = variant.tile
    if isinstance(tile, SparseTile):
        assert isinstance(step, Conv)
        return sparse_launches(step, tile, traits)
    if isinstance(step, MatMul):
        return [_launch(_from_matmul(step), tile, traits)]
    assert isinstance(step, Conv)
    if variant.winograd:
        return _winograd(step, variant.winograd, tile, traits)
    return [_launch(part, tile, traits) for part in _within_buffer(_from_conv(step), tile, traits)]


def _from_matmul(step: MatMul) -> Product:
    groups, rows, depth = step.x.shape
    return Product(
        layer=step.layer,
        window=Window(input=(1, rows), output=(1, rows)),
        groups=groups,
        depth=depth,
        columns=step.y.shape[2],
        x=step.x,
        x_group=step.x.strides[0],
        x_pixel=step.x.strides[1],
        y=step.y,
        y_group=step.y.strides[0],
        y_pixel=step.y.strides[1],
        weights=step.b,
        flops=2 * depth * step.y.size,
    )


def _from_conv(step: Conv) -> Product:
    outputs, depth = step.weights.shape[:2]
    window, columns, x_pixel = step.window, outputs // step.groups, depth * step.groups
    if step.groups == 1 and not window.padded and window.dilation[1] == 1:
        # A row of the window is then one run of memory, which gives a three-channel layer a loop worth entering.
        depth, window = depth * window.kernel[1], replace(window, kernel=(window.kernel[0], 1))
    return Product(
        layer=step.layer,
        window=window,
        groups=step.groups,
        depth=depth,
        columns=columns,
        x=step.x,
        x_pixel=x_pixel,
        x_group=depth if step.groups > 1 else 0,
        y=step.y,
        y_pixel=outputs,
        y_group=columns,
        weights=lambda: step.weights.transpose(0, 2, 3, 1).reshape(step.groups, columns, -1).transpose(0, 2, 1),
        flops=2 * step.weights.size * window.pixels,
        bias=step.bias,
        residual=step.residual,
        activation=step.activation,
    )


def _within_buffer(product: Product, tile: VectorTile | LocalTile, traits: Traits) -> list[Product]:
    """Cuts a layer by columns when its weights exceed the device's largest buffer, as VGG's first linear one can."""
    most = traits.buffer_bytes // (4 * product.steps) // tile.columns * tile.columns
    whole = product.weights
    if product.columns <= most or most == 0 or product.groups > 1 or isinstance(whole, View):
        return [product]

    def part(start: int, end: int) -> Product:
        return replace(
            product,
            columns=end - start,
            weights=lambda: whole()[:, :, start:end],
            flops=product.flops * (end - start) // product.columns,
            bias=None if product.bias is None else product.bias[start:end],
            y=replace(product.y, offset=product.y.offset + start),
            residual=product.residual and replace(product.residual, offset=product.residual.offset + start),
        )

    # The last part is moved back if it would be narrower than a tile.
    starts = [min(start, max(0, product.columns - tile.columns)) for start in range(0, product.columns, most)]
    return [part(start, min(start + most, product.columns)) for start in starts]


def _winograd(step: Conv, side: int, tile: VectorTile | LocalTile, traits: Traits) -> list[Launch]:
    outputs, inputs = step.weights.shape[:2]
    tiles = math.prod(ceil_div(size, side) for size in step.window.output)
    positions = (side + 2) ** 2
    # One spare cache line for each position stops them all from landing in the same cache set.
    spread, summed = (View.new((positions, tiles * channels + 16)) for channels in (inputs, outputs))

    def weights() -> Array:
        transform = np.kron(_WINOGRAD_FILTERS[side], _WINOGRAD_FILTERS[side]).astype(np.float32)
        taps = step.weights.transpose(2, 3, 1, 0).reshape(9, -1)
        return np.reshape(transform @ taps, (positions, inputs, outputs))

    def transform(kernel: str, channels: int, x: View, y: View, defines: Defines, *between: Storage) -> Launch:
        width = traits.width_for(channels)
        shape = {"TILE": side, "WIDTH": width, "CHANNELS": channels, "POSITION": tiles * channels + 16}
        return Launch(
            layer=step.layer,
            file="winograd",
            kernel=kernel,
            defines={**window_defines(step.window), **places(X=x, Y=y), **shape, **defines},
            arguments=[x.storage, *between, y.storage],
            work_items=each_item(tiles * channels // width),
            group_size=traits.heavy_group,
        )

    product = Product(
        layer=step.layer,
        window=Window(input=(1, tiles), output=(1, tiles)),
        groups=positions,
        depth=inputs,
        columns=outputs,
        x=spread,
        x_pixel=inputs,
        x_group=spread.strides[0],
        y=summed,
        y_pixel=outputs,
        y_group=summed.strides[0],
        weights=weights,
        flops=2 * step.weights.size * step.window.pixels,
    )
    finish = {**activation_defines(step.activation), **places(R=step.residual), "RESIDUAL": step.residual is not None}
    bias, residual = Storage.holding(step.bias), (step.residual or summed).storage
    return [
        transform("winograd_input", inputs, step.x, spread, {}),
        _launch(product, tile, traits),
        transform("winograd_output", outputs, summed, step.y, finish, bias, residual),
    ]


def _weights(product: Product, tile: VectorTile | LocalTile) -> tuple[Storage, Defines]:
    make, groups, steps, columns = product.weights, product.groups, product.steps, product.columns
    if isinstance(make, View):
        return make.storage, {**places(W=make), "W_GROUP": make.strides[0], "W_ROW": make.strides[1], "W_BLOCK": 0}
    if isinstance(tile, LocalTile):
        layout = {"W_GROUP": steps * columns, "W_ROW": columns, "W_BLOCK": 0}
        return Storage(groups * steps * columns, make), {**places(W=None), **layout}
    starts = [min(start, columns - tile.columns) for start in range(0, columns, tile.columns)]

    def panels() -> Array:
        matrix, packed = make(), np.empty((groups, len(starts), steps, tile.columns), np.float32)
        for block, start in enumerate(starts):
            packed[:, block] = matrix[:, :, start : start + tile.columns]
        return packed

    panel = steps * tile.columns
    layout = {"W_GROUP": len(starts) * panel, "W_ROW": tile.columns, "W_BLOCK": panel}
    return Storage(groups * len(starts) * panel, panels), {**places(W=None), **layout}


def _launch(product: Product, tile: VectorTile | LocalTile, traits: Traits) -> Launch:
    weights, weight_defines = _weights(product, tile)
    x, window = product.x.storage, product.window
    defines = {
        **window_defines(window),
        **activation_defines(product.activation),
        **places(X=product.x, Y=product.y, R=product.residual),
        **weight_defines,
        "GROUPS": product.groups,
        "DEPTH": product.depth,
        "COLUMNS": product.columns,
        "X_PIXEL": product.x_pixel,
        "X_GROUP": product.x_group,
        "Y_PIXEL": product.y_pixel,
        "Y_GROUP": product.y_group,
        "BIASED": product.bias is not None,
        "RESIDUAL": product.residual is not None,
    }
    # An argument that the kernel will not read still has to be some buffer.
    bias = x if product.bias is None else Storage.holding(product.bias)
    arguments = [x, weights, bias, product.residual.storage if product.residual else x]
    blocks = product.groups * ceil_div(product.columns, tile.columns)
    if isinstance(tile, VectorTile):
        kernel, group_size = "product_vector", traits.heavy_group
        outside = 4 * weights.size > _CACHED_BYTES and product.groups * window.pixels * product.depth < 4 * weights.size
        arguments.append(Storage.holding(np.zeros(product.depth)) if window.padded else x)
        defines |= {"ROWS": tile.rows, "VECTORS": tile.vectors, "WIDTH": tile.width, "PADDED": window.padded}
        defines |= {"WEIGHTS_OUTSIDE": outside, "PREFETCH": outside and weights.fill is not None and traits.is_cpu}
        work_items = each_item(blocks * ceil_div(window.pixels, tile.rows))
    else:
        kernel, group_size = "product_tiled", tile.work_items
        defines |= {"LANES_DOWN": tile.lanes_down, "LANES_ACROSS": tile.lanes_across, "ROWS": tile.rows_each}
        defines |= {"SLICE": tile.slice, "WIDTH": 4}
        item_rows = ceil_div(window.pixels, tile.rows) * tile.rows if weights.item_stride else window.pixels

        def work_items(items: int) -> int:
            return ceil_div(items * item_rows, tile.rows) * blocks * group_size

    return Launch(
        layer=product.layer,
        file=kernel,
        kernel=kernel,
        defines=defines,
        arguments=[*arguments, product.y.storage],
        work_items=work_items,
        group_size=group_size,
        flops=product.flops,
    )
