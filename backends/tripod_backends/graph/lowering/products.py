"""Convolutions and matrix products."""

import math
from dataclasses import replace

import numpy as np

from tripod_backends.graph.ir import Node, Shape
from tripod_backends.graph.lowering.builder import Builder, Rule, channels_last
from tripod_backends.graph.lowering.windows import window_of
from tripod_backends.graph.steps import Attention, Conv, MatMul, Softmax, Window
from tripod_backends.graph.views import View

# With fewer channels than this, testing each tap against the border costs more than padding the image first.
_FEW_CHANNELS = 8


def _conv(builder: Builder, node: Node, shape: Shape) -> View:
    x = builder.view(node.inputs[0])
    return _convolved(
        builder, node, x, window_of(node, x.shape, shape, builder.constant(node.inputs[1]).shape[2:]), shape
    )


def _transposed_conv(builder: Builder, node: Node, shape: Shape) -> View:
    """Lowers a transposed convolution to a plain one, on pixels that are spread out by the stride with zeros."""
    x, options, rank = builder.view(node.inputs[0]), node.attributes, len(shape) - 2
    kernel, dilations = builder.constant(node.inputs[1]).shape[2:], options.get("dilations", [1] * rank)
    for axis, stride in enumerate(options.get("strides", [1] * rank)):
        size, new, reach = x.shape[2 + axis], shape[2 + axis], (kernel[axis] - 1) * dilations[axis]
        cropped = options.get("pads", [0] * rank)[axis]
        if (mode := options.get("auto_pad", "")).startswith("SAME") or "output_shape" in options:
            total = max(0, stride * (size - 1) + options.get("output_padding", [0] * rank)[axis] + reach + 1 - new)
            cropped = total // 2 if mode == "SAME_UPPER" else total - total // 2
        positions, gaps = np.divmod(np.arange(new + reach)[:, None] + cropped - reach, stride)
        is_pixel = (gaps == 0) & (positions >= 0) & (positions < size)
        x = builder.resample(x, 2 + axis, positions.clip(0, size - 1), is_pixel.astype(np.float32))
    window = window_of(replace(node, attributes={"dilations": dilations}), x.shape, shape, kernel)
    return _convolved(builder, node, x, window, shape)


def _convolved(builder: Builder, node: Node, x: View, window: Window, shape: Shape) -> View:
    weights, bias = builder.constant(node.inputs[1]), builder.constant(node.inputs[2])
    order, groups = channels_last(len(shape)), node.attributes.get("group", 1)
    if window.padded and x.shape[1] < _FEW_CHANNELS and groups == 1 and len(shape) == 4 and not builder.for_library:
        sides = map(sum, zip(window.before, window.input, window.after, strict=True))
        height, width = (side + -side % 4 for side in sides)  # So that whole vectors can clear it.
        x = builder.pad(x, (0, 0, *window.before), (*x.shape[:2], height, width), 0.0, order)
        window = replace(window, input=(height, width), before=(0, 0), after=(0, 0))
    x, y = builder.dense(x, order), View.new(shape, order)
    residual = builder.dense(builder.view(node.residual), order) if node.residual else None
    images = shape[0] if builder.for_library else 1
    for first in range(0, shape[0], images):  # More than one only in a model whose batch size is wired in.
        step = Conv(
            layer=node.name,
            x=x.sliced(0, first, images),
            y=y.sliced(0, first, images),
            window=window,
            weights=weights.reshape(*weights.shape[:2], *window.kernel),
            bias=bias,
            groups=groups,
            held_as="int8" if node.grid else "float32",
            grid=node.grid,
            residual=residual and residual.sliced(0, first, images),
            activation=node.activation,
        )
        builder.add(step)
    return y


def _linear(builder: Builder, node: Node, shape: Shape) -> View:
    x, rows = builder.view(node.inputs[0]), math.prod(shape[:-1])
    order = _last_axis_innermost(x)
    step = Conv(
        layer=node.name,
        x=builder.dense(x, order),
        y=View.new(shape, order),
        window=Window(input=(1, rows), output=(1, rows)),
        weights=builder.constant(node.inputs[1])[:, :, None, None],
        bias=builder.constant(node.inputs[2]),
        held_as="int8" if node.grid else "float32",
        grid=node.grid,
        residual=builder.dense(builder.view(node.residual), order) if node.residual else None,
        activation=node.activation,
    )
    return builder.add(step)


def _last_axis_innermost(view: View) -> Shape:
    last = len(view.shape) - 1
    return *(axis for axis in view.order if axis != last), last


def product(builder: Builder, x: View, b: View, into: View | None = None) -> View:
    """Multiplies [..., rows, depth] by [..., depth, columns], and returns [groups, rows, columns]."""
    outer = np.broadcast_shapes(x.shape[:-2], b.shape[:-2])

    def stacked(view: View) -> View:
        view = view.broadcast((*outer, *view.shape[-2:]))
        shape = (math.prod(outer), *view.shape[-2:])
        contiguous = view.shape[-1] == 1 or view.strides[-1] == 1
        return (contiguous and view.reshaped(shape)) or builder.reshape(builder.copy(view), shape)

    x, b = stacked(x), stacked(b)
    return builder.add(MatMul(layer=builder.layer, x=x, b=b, y=into or View.new((*x.shape[:2], b.shape[2]))))


def _matmul(builder: Builder, node: Node, shape: Shape) -> View:
    x, b = map(builder.view, node.inputs)
    return _any_ranks(builder, x, b, shape)


def _any_ranks(builder: Builder, x: View, b: View, shape: Shape) -> View:
    x = x if len(x.shape) > 1 else builder.reshape(x, (1, *x.shape))
    b = b if len(b.shape) > 1 else builder.reshape(b, (*b.shape, 1))
    return builder.reshape(product(builder, x, b), shape)


def _swapped(view: View) -> View:
    axes = range(len(view.shape))
    return view.transposed((*axes[:-2], *reversed(axes[-2:])))


def _gemm(builder: Builder, node: Node, shape: Shape) -> View:
    """Lowers the rare Gemm that is not a linear layer."""
    x, b = (
        _swapped(builder.view(name)) if node.attributes.get(flag) else builder.view(name)
        for name, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    operands = [_any_ranks(builder, x, b, shape), View.of(node.attributes.get("alpha", 1.0))]
    if node.input(2):
        beta = View.of(node.attributes.get("beta", 1.0))
        operands.append(builder.map("mul", builder.view(node.inputs[2]), beta, into=View.new(shape)))
    return builder.elementwise("mul", shape, *operands)


def _attention(builder: Builder, node: Node, shape: Shape) -> View:
    queries, keys, values = map(builder.view, node.inputs)
    *outer, heads, rows, depth = range(len(shape))
    # Heads lie side by side, as fused kernels write them and as the next layer reads them.
    y = View.new(shape, (*outer, rows, heads, depth))
    if not builder.for_library:
        return _attention_in_steps(builder, node, queries, keys, values, y)
    step = Attention(
        layer=node.name,
        x=queries,
        keys=_swapped(keys),
        values=values,
        y=y,
        scale=node.attributes["scale"],
        mask=node.attributes["mask"],
    )
    return builder.add(step)


def _attention_in_steps(builder: Builder, node: Node, queries: View, keys: View, values: View, y: View) -> View:
    """Lowers attention to two products and a softmax. The keys are scaled in the pass that transposes them."""
    keys = builder.map("mul", keys, View.of(node.attributes["scale"]), into=View.new(keys.shape))
    shape = (*queries.shape[:-1], keys.shape[-1])
    scores = builder.reshape(product(builder, queries, keys), shape)
    if (mask := node.attributes["mask"]) is not None:
        scores = builder.map("add", scores, View.of(mask), into=View.new(shape))
    weights = builder.add(Softmax(layer=node.name, x=scores, y=View.new(shape), count=shape[-1], log=False))
    if into := y.reshaped((math.prod(y.shape[:-2]), *y.shape[-2:])):
        product(builder, weights, values, into)
        return y
    return builder.reshape(product(builder, weights, values), y.shape)


RULES: dict[str, Rule] = {
    "Conv": _conv,
    "FusedAttention": _attention,
    "Gemm": _gemm,
    "Linear": _linear,
    "MatMul": _matmul,
    "TransposedConv": _transposed_conv,
}
