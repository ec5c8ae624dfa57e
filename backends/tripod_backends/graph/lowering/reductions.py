"""Pools, reductions and normalisations."""

import math
from collections.abc import Collection

import numpy as np

from tripod_backends.graph.ir import Activation, Node, Shape
from tripod_backends.graph.lowering.builder import Builder, Rule, Unsupported, channels_last
from tripod_backends.graph.lowering.windows import window_of
from tripod_backends.graph.steps import LayerNorm, Lrn, Pool, Reduce, Softmax
from tripod_backends.graph.views import View

_REDUCTIONS = {"ReduceL2": "l2", "ReduceMax": "max", "ReduceMean": "mean", "ReduceMin": "min", "ReduceSum": "sum"}
_GLOBAL_POOLS = {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"}
# One work-item walks a whole reduction, so a longer one is done in two stages to keep a GPU busy.
_LONGEST_REDUCTION = 256


def _pool(builder: Builder, node: Node, shape: Shape) -> View:
    if len(node.outputs) > 1 and builder.graph.uses()[node.outputs[1]]:
        raise Unsupported("its indices are used")
    order = channels_last(len(shape))
    x = builder.view(node.inputs[0])
    window = window_of(node, x.shape, shape, node.attributes["kernel_shape"])
    op = "max" if node.op == "MaxPool" else "mean_with_padding" if node.attributes.get("count_include_pad") else "mean"
    return builder.add(Pool(layer=node.name, op=op, window=window, x=builder.dense(x, order), y=View.new(shape, order)))


def reduced(builder: Builder, op: str, x: View, axes: Collection[int], shape: Shape) -> View:
    order = [axis for axis in x.order if x.shape[axis] > 1]
    first = next((place for place, axis in enumerate(order) if axis in axes), 0)
    inner_axes = [axis for axis in order[first:] if axis not in axes]
    ones = [axis for axis in range(len(x.shape)) if axis not in order]
    order = [*ones, *order[:first], *(axis for axis in order if axis in axes), *inner_axes]
    x = builder.dense(x, order)
    count, inner = math.prod(x.shape[axis] for axis in axes), math.prod(x.shape[axis] for axis in inner_axes)
    y = View.new(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), order)
    part = max(size for size in range(1, math.isqrt(count) + 1) if count % size == 0)
    if count > _LONGEST_REDUCTION and part > 1 and inner > 1 and not builder.for_library:
        x = builder.add(Reduce(layer=builder.layer, op=op, x=x, y=View.new((x.size // part,)), count=part, inner=inner))
        count //= part
    return builder.reshape(builder.add(Reduce(layer=builder.layer, op=op, x=x, y=y, count=count, inner=inner)), shape)


def _reduce(builder: Builder, node: Node, shape: Shape) -> View:
    x = builder.view(node.inputs[0])
    axes = builder.integers(node, "axes", 1)
    if x.size == 0:
        raise Unsupported("empty tensor")
    if not axes:
        axes = [] if node.attributes.get("noop_with_empty_axes") else list(range(len(x.shape)))
    return reduced(builder, _REDUCTIONS[node.op], x, {axis % len(x.shape) for axis in axes}, shape)


def _global_pool(builder: Builder, node: Node, shape: Shape) -> View:
    return reduced(builder, _GLOBAL_POOLS[node.op], builder.view(node.inputs[0]), range(2, len(shape)), shape)


def _softmax(builder: Builder, node: Node, shape: Shape) -> View:
    x, modern = builder.view(node.inputs[0]), builder.graph.opset >= 13
    axis = node.attributes.get("axis", -1 if modern else 1) % len(shape)
    axes = [axis] if modern else range(axis, len(shape))
    order = [*(other for other in x.order if other not in axes), *axes]
    step = Softmax(
        layer=node.name,
        x=builder.dense(x, order),
        y=View.new(shape, order),
        count=math.prod(shape[axis] for axis in axes),
        log=node.op == "LogSoftmax",
    )
    return builder.add(step)


def _layer_norm(builder: Builder, node: Node, shape: Shape) -> View:
    row = shape[node.attributes.get("axis", -1) :]
    scale, shift = (builder.constant(name) if name else np.zeros(()) for name in (node.input(1), node.input(2)))
    if max(scale.ndim, shift.ndim) > len(row):
        raise Unsupported("a scale that varies between rows")
    step = LayerNorm(
        layer=node.name,
        x=builder.dense(builder.view(node.inputs[0])),
        y=View.new(shape),
        scale=np.broadcast_to(scale, row),
        shift=np.broadcast_to(shift, row),
        epsilon=node.attributes.get("epsilon", 1e-5),
    )
    return builder.add(step)


def _group_norm(builder: Builder, node: Node, shape: Shape) -> View:
    """Lowers a group norm. Each channel is reduced before each group, so channels-last data need not move."""
    x, groups, pixels = builder.view(node.inputs[0]), node.attributes["groups"], range(2, len(shape))
    by_group, by_channel = (shape[0], groups, shape[1] // groups), (*shape[:2], *[1] * len(pixels))

    def of_each_group(op: str, values: View) -> View:
        return reduced(builder, op, reduced(builder, op, values, pixels, by_group), [2], (*by_group[:2], 1))

    mean = builder.copy(of_each_group("mean", x).broadcast(by_group))
    centred = builder.elementwise("sub", shape, x, builder.reshape(mean, by_channel))
    # The deviation is the length of the centred values over the root of their number.
    length, count = of_each_group("l2", centred), math.prod(shape[1:]) // groups
    floor = View.of(count * node.attributes.get("epsilon", 1e-5))
    length = builder.elementwise("mul", length.shape, length, length, floor, activation=Activation("sqrt"))
    scale, shift = (builder.constant(name) for name in node.inputs[1:])
    gain = builder.map("div", View.of(scale.reshape(groups, -1) * count**0.5), length, into=View.new(by_group))
    operands = centred, builder.reshape(gain, by_channel), View.of(shift.reshape(by_channel[1:]))
    return builder.elementwise("mul", shape, *operands, activation=node.activation)


def _lp_norm(builder: Builder, node: Node, shape: Shape) -> View:
    x, axis = builder.view(node.inputs[0]), node.attributes.get("axis", -1) % len(shape)
    kept = (*shape[:axis], 1, *shape[axis + 1 :])
    if node.attributes.get("p", 2) == 2:
        length = reduced(builder, "l2", x, [axis], kept)
    else:
        length = reduced(
            builder, "sum", builder.elementwise("copy", shape, x, activation=Activation("abs")), [axis], kept
        )
    # A row of zeros stays zeros.
    return builder.elementwise("div", shape, x, builder.elementwise("where", kept, length, length, View.of(1.0)))


def _lrn(builder: Builder, node: Node, shape: Shape) -> View:
    order, options = channels_last(len(shape)), node.attributes
    step = Lrn(
        layer=node.name,
        x=builder.dense(builder.view(node.inputs[0]), order),
        y=View.new(shape, order),
        size=options["size"],
        alpha=options.get("alpha", 1e-4),
        beta=options.get("beta", 0.75),
        bias=options.get("bias", 1.0),
    )
    return builder.add(step)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(_GLOBAL_POOLS, _global_pool),
    "AveragePool": _pool,
    "GroupNorm": _group_norm,
    "LRN": _lrn,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax,
    "LpNormalization": _lp_norm,
    "MaxPool": _pool,
    "Softmax": _softmax,
}
