"""Launches for the steps that have only one kernel."""

import math

import numpy as np

from tripod_backends.graph.steps import Conv, LayerNorm, Lrn, Map, Pool, Reduce, Softmax, Step
from tripod_backends.graph.views import Storage, View, merged_axes
from tripod_backends.model import ImageInput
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


def normalise_launch(image: ImageInput, pixels: Storage, y: View, traits: Traits) -> Launch:
    count, span = y.size // image.channels, 256 if traits.is_cpu else 1
    scale, bias = (Storage.holding(np.broadcast_to(values, image.channels)) for values in (image.scale, image.bias))
    return Launch(
        layer="normalise",
        file="normalise",
        kernel="normalise",
        defines={
            "WIDTH": 1,
            "PIXELS": count,
            "SPAN": span,
            "CHANNELS": image.channels,
            "BGR": image.bgr,
            "WHOLE_NUMBERS": image.dtype == "uint8",
        },
        arguments=[pixels, scale, bias, y.storage],
        work_items=lambda items: ceil_div(items * count, span),
        group_size=traits.heavy_group,
    )


def simple_launch(step: Step, traits: Traits) -> Launch:
    match step:
        case Map():
            return _map(step, traits)
        case Conv():
            return _depthwise(step, traits)
        case Pool():
            return _pool(step, traits)
        case Reduce():
            width = traits.width_for(step.inner)
            outer = step.y.size // step.inner
            defines: Defines = {"OP": f"OP_{step.op.upper()}", "OUTER": outer, "COUNT": step.count, "INNER": step.inner}
            return _launch(step, traits, "reduce", {**defines, "WIDTH": width}, step.y.size // width)
        case Softmax():
            return _rows(step, traits, "softmax", step.count, {"LOGARITHM": step.log})
        case LayerNorm():
            constants = Storage.holding(step.scale), Storage.holding(step.shift)
            return _rows(step, traits, "layer_norm", step.scale.size, {"EPSILON": float(step.epsilon)}, *constants)
        case Lrn():
            channels = step.x.shape[1]
            width = traits.width_for(channels)
            defines = {
                "SIZE": step.size,
                "ALPHA": float(step.alpha),
                "BETA": float(step.beta),
                "BIAS": float(step.bias),
            }
            defines = {**defines, "WIDTH": width, "CHANNELS": channels, "VALUES": step.x.size}
            return _launch(step, traits, "lrn", defines, step.x.size // width)
    raise TypeError(f"no kernel for {type(step).__name__}")


def _launch(
    step: Step,
    traits: Traits,
    kernel: str,
    defines: Defines,
    count: int,
    *between: Storage,
    file: str = "",
    flops: int = 0,
) -> Launch:
    return Launch(
        layer=step.layer,
        file=file or kernel,
        kernel=kernel,
        defines={**defines, **places(X=step.x, Y=step.y)},
        arguments=[step.x.storage, *between, step.y.storage],
        work_items=each_item(count),
        group_size=traits.heavy_group,
        flops=flops,
    )


def _rows(step: Step, traits: Traits, kernel: str, count: int, defines: Defines, *constants: Storage) -> Launch:
    rows = step.x.size // count
    defines = {**defines, "WIDTH": traits.vector_width, "ROWS": rows, "COUNT": count}
    return _launch(step, traits, kernel, defines, rows, *constants, file="rows")


def _depthwise(step: Conv, traits: Traits) -> Launch:
    channels, (height, across) = step.groups, step.window.output
    width, span = traits.width_for(channels), min(across, 7 if traits.is_cpu else 2)
    defines = {
        **window_defines(step.window),
        **activation_defines(step.activation),
        **places(R=step.residual),
        "WIDTH": width,
        "CHANNELS": channels,
        "SPAN": span,
        "RESIDUAL": step.residual is not None,
    }
    between = Storage.holding(step.weights[:, 0].transpose(1, 2, 0)), Storage.holding(step.bias)
    count = channels // width * ceil_div(across, span) * height
    flops = 2 * step.weights.size * step.window.pixels
    return _launch(step, traits, "depthwise", defines, count, *between, (step.residual or step.x).storage, flops=flops)


def _pool(step: Pool, traits: Traits) -> Launch:
    images, channels = step.x.shape[:2]
    width = traits.width_for(channels)
    vectors = math.gcd(4, channels // width) if traits.is_cpu else 1
    defines = {
        **window_defines(step.window),
        "OP": f"OP_{step.op.upper()}",
        "WIDTH": width,
        "VECTORS": vectors,
        "IMAGES": images,
        "CHANNELS": channels,
        "PAD_BOTTOM": step.window.after[0],
        "PAD_RIGHT": step.window.after[1],
    }
    return _launch(step, traits, "pool", defines, step.y.size // (width * vectors))


def _map(step: Map, traits: Traits) -> Launch:
    operands = [view for view in (step.x, step.b, step.c) if view]
    views = [view.transposed(step.y.order) for view in (step.x, step.b or step.x, step.c or step.x, step.y)]
    sizes, strides = merged_axes(views[0].shape, [view.strides for view in views])
    sizes, strides = sizes[::-1] or [1], [own[::-1] or [1] for own in strides]
    contiguous = strides[3][0] == 1 and all(own[0] in (0, 1) for own in strides)
    width = traits.width_for(sizes[0]) if contiguous else 1
    sizes[0] //= width

    def int8(axes: list[int], seventh: int, eighth: int) -> np.ndarray:
        return np.array([*axes, *[0] * (6 - len(axes)), seventh, eighth], np.int32)

    layouts = [
        int8([own[0] * width, *own[1:]], view.storage.item_stride, view.offset)
        for own, view in zip(strides, views, strict=True)
    ]
    return Launch(
        layer=step.layer,
        file="map",
        kernel="map",
        defines={
            **activation_defines(step.activation),
            **{f"{name}_SPLAT": own[0] == 0 for name, own in zip("XBC", strides, strict=False)},
            "OP": f"OP_{step.op.upper()}",
            "OPERANDS": len(operands),
            "RANK": len(sizes),
            "WIDTH": width,
        },
        arguments=[*(view.storage for view in views), int8(sizes, math.prod(sizes), 0), *layouts],
        work_items=each_item(math.prod(sizes)),
        group_size=traits.light_group,
    )
