"""Launches for the steps that have only one kernel."""

import math
from dataclasses import replace

import numpy as np

from tripod_backends.graph.steps import Conv, LayerNorm, Lrn, Map, Pool, Reduce, Resample, Softmax, Step
from tripod_backends.graph.views import Storage, View, merged_axes
from tripod_backends.model import ImageInput
from tripod_backends.opencl.launch import (
    Defines,
    Family,
    Launch,
    Traits,
    activation_defines,
    aligned,
    ceil_div,
    each_item,
    formats,
    places,
    whole,
    window_defines,
)

# Below this, most of a work-group would have no value of its row.
_SHORTEST_SHARED_ROW = 32
_SHORTEST_WHOLE_ROW = 16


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


def simple_launch(step: Step, traits: Traits, family: Family) -> Launch:
    if family == "tiled":
        traits = replace(traits, is_cpu=False, vector_width=4)
    match step:
        case Map():
            return map_launch(step, traits)
        case Conv():
            return _depthwise(step, traits)
        case Pool():
            return _pool(step, traits)
        case Reduce():
            width = traits.width_for(step.inner)
            outer = step.y.size // step.inner
            defines: Defines = {"OP": f"OP_{step.op.upper()}", "OUTER": outer, "COUNT": step.count, "INNER": step.inner}
            return _launch(step, traits, "reduce", {**defines, "WIDTH": width}, step.y.size // width)
        case Resample():
            return _resample(step, traits)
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
    rows, lanes = step.x.size // count, traits.light_group
    if not traits.is_cpu and count >= _SHORTEST_SHARED_ROW:
        defines = {**defines, "WIDTH": 1, "ROWS": rows, "COUNT": count, "LANES": lanes}
        return _launch(step, traits, f"{kernel}_shared", defines, rows * lanes, *constants, file="rows_shared")
    defines = {**defines, "WIDTH": traits.vector_width, "ROWS": rows, "COUNT": count}
    return _launch(step, traits, kernel, defines, rows, *constants, file="rows")


def _depthwise(step: Conv, traits: Traits) -> Launch:
    channels, (height, across) = step.groups, step.window.output
    width = traits.width_for(channels)
    # As int8, these few weights would save next to nothing.
    weights = Storage.holding(
        step.weights[:, 0].transpose(1, 2, 0), "float16" if step.held_as == "float16" else "float32"
    )
    defines = {
        **window_defines(step.window),
        **activation_defines(step.activation),
        **places(R=step.residual),
        **formats(W=whole(weights)),
        "WIDTH": width,
        "CHANNELS": channels,
        "RESIDUAL": step.residual is not None,
    }
    if traits.is_cpu:
        kernel, lines, span = "depthwise", 1, min(across, 7)
    else:
        # A larger window leaves no registers for a second line.
        small = max(step.window.kernel) <= 3 and step.window.dilation == (1, 1)
        kernel, lines, span = "depthwise_patch", min(height, 2 if small else 1), min(across, 2)
        defines |= {"LINES": lines, "ALIGNED": aligned(width, [step.x, step.y, step.residual])}
    between = weights, Storage.holding(step.bias), (step.residual or step.x).storage
    count = channels // width * ceil_div(across, span) * ceil_div(height, lines)
    flops = 2 * step.weights.size * step.window.pixels
    return _launch(step, traits, kernel, {**defines, "SPAN": span}, count, *between, flops=flops)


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
        "ALIGNED": not traits.is_cpu and aligned(width, [step.x, step.y]),
    }
    return _launch(step, traits, "pool", defines, step.y.size // (width * vectors))


def _resample(step: Resample, traits: Traits) -> Launch:
    width, (results, taps) = traits.width_for(step.inner), step.positions.shape
    vectors = math.gcd(4, step.inner // width) if traits.is_cpu else 1
    defines = {
        "WIDTH": width,
        "VECTORS": vectors,
        "OUTER": step.x.size // (step.count * step.inner),
        "COUNT": step.count,
        "INNER": step.inner,
        "RESULTS": results,
        "TAPS": taps,
        "ALIGNED": not traits.is_cpu and aligned(width, [step.x, step.y]),
    }
    table = Storage.holding(np.stack([step.positions, step.weights], axis=-1).astype(np.float32))
    return _launch(step, traits, "resample", defines, step.y.size // (width * vectors), table)


def map_launch(step: Map, traits: Traits) -> Launch:
    operands = [view for view in (step.x, step.b, step.c) if view]
    views = [view.transposed(step.y.order) for view in (step.x, step.b or step.x, step.c or step.x, step.y)]
    sizes, strides = merged_axes(views[0].shape, [view.strides for view in views])
    sizes, strides = sizes[::-1] or [1], [own[::-1] or [1] for own in strides]
    contiguous = strides[3][0] == 1 and all(own[0] in (0, 1) for own in strides)
    width = traits.width_for(sizes[0]) if contiguous else 1
    sizes[0] //= width
    # A CPU would spend longer dividing a work-item's number into indices than moving its one vector.
    whole_rows = traits.is_cpu and sizes[0] >= _SHORTEST_WHOLE_ROW and math.prod(sizes[1:]) >= 4 * traits.compute_units
    row, sizes[0] = (sizes[0], 1) if whole_rows else (0, sizes[0])
    vectors = [(view, own) for view, own in zip(views, strides, strict=True) if own[0]]
    on_boundaries = all(aligned(width, [view], *own[1:]) for view, own in vectors)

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
            **formats(**dict(zip("XBCY", views, strict=True))),
            "ALIGNED": not traits.is_cpu and on_boundaries,
            "OP": f"OP_{step.op.upper()}",
            "OPERANDS": len(operands),
            "RANK": len(sizes),
            "WHOLE_ROWS": whole_rows,
            "WIDTH": width,
        },
        arguments=[*(view.storage for view in views), int8(sizes, math.prod(sizes), row), *layouts],
        work_items=each_item(math.prod(sizes)),
        group_size=traits.heavy_group if whole_rows else traits.light_group,
    )
