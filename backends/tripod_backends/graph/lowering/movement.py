"""Operators that rearrange values. Most only make a new view."""

import numpy as np

from tripod_backends.graph.ir import Node, Shape
from tripod_backends.graph.lowering.builder import Builder, Rule, Unsupported
from tripod_backends.graph.views import View

_MOST_GATHERED = 16


def _reshape(builder: Builder, node: Node, shape: Shape) -> View:
    return builder.reshape(builder.view(node.inputs[0]), shape)


def _transpose(builder: Builder, node: Node, shape: Shape) -> View:
    return builder.view(node.inputs[0]).transposed(node.attributes.get("perm", range(len(shape))[::-1]))


def _expand(builder: Builder, node: Node, shape: Shape) -> View:
    return builder.view(node.inputs[0]).broadcast(shape)


def _slice(builder: Builder, node: Node, shape: Shape) -> View:
    view = builder.view(node.inputs[0])
    starts = builder.integers(node, "starts", 1) or []
    axes = builder.integers(node, "axes", 3) or range(len(starts))
    steps = builder.integers(node, "steps", 4) or [1] * len(starts)
    for start, axis, step in zip(starts, axes, steps, strict=True):
        size = view.shape[axis]
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        view = view.sliced(axis, first, shape[axis], step if shape[axis] > 1 else 1)
    return view


def _split(builder: Builder, node: Node, shape: Shape) -> View:
    view, axis, start = builder.view(node.inputs[0]), node.attributes.get("axis", 0), 0
    for name in node.outputs:
        count = builder.graph.shapes[name][axis]
        builder.views[name] = view.sliced(axis, start, count)
        start += count
    return builder.views[node.outputs[0]]


def _joined(builder: Builder, parts: list[View], axis: int) -> View:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    result, start = View.new(tuple(shape), max(parts, key=lambda part: part.size).order), 0
    for part in parts:
        if part.size:
            builder.map("copy", part, into=result.sliced(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return result


def _concat(builder: Builder, node: Node, shape: Shape) -> View:
    return _joined(builder, [builder.view(name) for name in node.inputs], node.attributes["axis"])


def _gather(builder: Builder, node: Node, shape: Shape) -> View:
    view, axis = builder.view(node.inputs[0]), node.attributes.get("axis", 0)
    indices = (builder.constant(node.inputs[1]).reshape(-1) % view.shape[axis]).tolist()
    steps = set(np.diff(indices).tolist()) or {1}
    if len(steps) == 1:
        return builder.reshape(view.sliced(axis, indices[0], len(indices), steps.pop()), shape)
    if len(indices) > _MOST_GATHERED:
        raise Unsupported(f"more than {_MOST_GATHERED} unevenly spaced indices")
    return builder.reshape(_joined(builder, [view.sliced(axis, index, 1) for index in indices], axis), shape)


def _pad(builder: Builder, node: Node, shape: Shape) -> View:
    if (mode := node.attributes.get("mode", "constant")) != "constant":
        raise Unsupported(f"mode {mode}")
    view = builder.view(node.inputs[0])
    pads = builder.integers(node, "pads", 1) or []
    axes = builder.integers(node, "axes", 3) or range(len(shape))
    before = [0] * len(shape)
    for axis, start, end in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        view = view.sliced(axis, max(0, -start), view.shape[axis] + min(0, start) + min(0, end))
        before[axis] = max(0, start)
    if view.shape == shape:
        return view
    value = builder.constant(node.input(2)).item() if node.input(2) else node.attributes.get("value", 0.0)
    return builder.pad(view, before, shape, value, view.order)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
