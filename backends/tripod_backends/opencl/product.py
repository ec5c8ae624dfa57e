"""A convolution or matrix product as the kernels of both families see it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tripod_backends.graph.ir import NO_ACTIVATION, Activation, Array
from tripod_backends.graph.steps import Conv, MatMul, Window
from tripod_backends.graph.views import Element, View
from tripod_backends.opencl.launch import Defines, activation_defines, places, window_defines


@dataclass(frozen=True, slots=True, kw_only=True)
class Product:
    """One launch's matrix product, in the terms of `product_vector.cl`.

    Constant `weights` are a function that returns [group][step][column]. For int8 weights it returns the integers, and
    each column's sum of x times (weight - `weight_zero`) is multiplied by that column's factor.
    """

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
    held_as: Element = "float32"
    weight_zero: int = 0
    factors: Array | None = None
    bias: Array | None = None
    residual: View | None = None
    activation: Activation = NO_ACTIVATION
    pairs: int = 0
    """How many pairs of channels are multiplied as `pairs.py` describes. The weights then have two more rows."""

    @property
    def steps(self) -> int:
        return math.prod(self.window.kernel) * self.depth + 2 * bool(self.pairs)

    @property
    def result_defines(self) -> Defines:
        """The defines with which a kernel turns its sums into y."""
        return {
            **activation_defines(self.activation),
            **places(Y=self.y, R=self.residual),
            "OUT_H": self.window.output[0],
            "OUT_W": self.window.output[1],
            "GROUPS": self.groups,
            "COLUMNS": self.columns,
            "Y_PIXEL": self.y_pixel,
            "Y_GROUP": self.y_group,
            "BIASED": self.bias is not None,
            "SCALED": self.factors is not None,
            "RESIDUAL": self.residual is not None,
        }

    @property
    def defines(self) -> Defines:
        return {
            **window_defines(self.window),
            **self.result_defines,
            **places(X=self.x),
            "PADDED": self.window.padded,
            "DEPTH": self.depth,
            "X_PIXEL": self.x_pixel,
            "X_GROUP": self.x_group,
        }


def from_matmul(step: MatMul) -> Product:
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
        held_as=step.b.storage.element,
        flops=2 * depth * step.y.size,
    )


def from_conv(step: Conv) -> Product:
    outputs, depth = step.weights.shape[:2]
    window, columns, x_pixel, grid = step.window, outputs // step.groups, depth * step.groups, step.grid
    if step.groups == 1 and not window.padded and window.dilation[1] == 1:
        # A row of the window is then one run of memory, which gives a three-channel layer a loop worth entering.
        depth, window = depth * window.kernel[1], replace(window, kernel=(window.kernel[0], 1))

    def weights() -> Array:
        values = step.weights
        if grid:
            values = np.rint(values / np.where(grid.scale == 0, 1, grid.scale).reshape(-1, 1, 1, 1)) + grid.zero
        return values.transpose(0, 2, 3, 1).reshape(step.groups, columns, -1).transpose(0, 2, 1)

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
        weights=weights,
        flops=2 * step.weights.size * window.pixels,
        held_as=step.held_as,
        weight_zero=grid.zero if grid else 0,
        factors=grid.scale if grid else None,
        bias=step.bias,
        residual=step.residual,
        activation=step.activation,
    )


def within_buffer(product: Product, tile_columns: int, buffer_bytes: int) -> list[Product]:
    """Cuts a layer by columns when its weights exceed the device's largest buffer, as VGG's first linear one can."""
    most = buffer_bytes // (4 * product.steps) // tile_columns * tile_columns
    whole = product.weights
    if product.columns <= most or most == 0 or product.groups > 1 or isinstance(whole, View):
        return [product]

    def part(start: int, end: int) -> Product:
        return replace(
            product,
            columns=end - start,
            weights=lambda: whole()[:, :, start:end],
            flops=product.flops * (end - start) // product.columns,
            factors=None if product.factors is None else product.factors[start:end],
            bias=None if product.bias is None else product.bias[start:end],
            y=replace(product.y, offset=product.y.offset + start),
            residual=product.residual and replace(product.residual, offset=product.residual.offset + start),
        )

    # The last part is moved back if it would be narrower than a tile.
    starts = [min(start, max(0, product.columns - tile_columns)) for start in range(0, product.columns, most)]
    return [part(start, min(start + most, product.columns)) for start in starts]
