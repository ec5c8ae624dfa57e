"""A 3 x 3 convolution as two transforms with a matrix product between them."""

import math
from collections.abc import Callable

import numpy as np

from tripod_backends.graph.ir import Array
from tripod_backends.graph.steps import Conv, Window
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
from tripod_backends.opencl.product import Product

_FILTERS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


def winograd_launches(
    step: Conv, side: int, traits: Traits, multiply: Callable[[Product], list[Launch]]
) -> list[Launch]:
    outputs, inputs = step.weights.shape[:2]
    tiles = math.prod(ceil_div(size, side) for size in step.window.output)
    positions = (side + 2) ** 2
    # One spare cache line for each position stops them all from landing in the same cache set.
    spread, summed = (View.new((positions, tiles * channels + 16)) for channels in (inputs, outputs))

    def weights() -> Array:
        transform = np.kron(_FILTERS[side], _FILTERS[side]).astype(np.float32)
        taps = step.weights.transpose(2, 3, 1, 0).reshape(9, -1)
        return np.reshape(transform @ taps, (positions, inputs, outputs))

    def transform(kernel: str, channels: int, x: View, y: View, defines: Defines, *between: Storage) -> Launch:
        # A GPU's work-item has no registers for a whole patch of vectors.
        width = traits.width_for(channels) if traits.is_cpu else 1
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
        transform("winograd_input", inputs, step.x, spread, {"BRANCHLESS": not traits.is_cpu}),
        *multiply(product),
        transform("winograd_output", outputs, summed, step.y, finish, bias, residual),
    ]
