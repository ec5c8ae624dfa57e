"""Operators that rearrange values. Most only make a new view."""

from typing import Literal

import numpy as np

from tripod_backends.graph.ir import Node, Shape
from tripod_backends.graph.lowering.builder import Builder, Rule, Unsupported
from tripod_backends.graph.views import View

_PAD_MODES: dict[str, Literal["edge", "reflect", "wrap"]] = {"edge": "edge", "reflect": "reflect", "wrap": "wrap"}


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


def _concat(builder: Builder, node: Node, shape: Shape) -> View:
    return builder.join([builder.view(name) for name in node.inputs], node.attributes["axis"])


def _tile(builder: Builder, node: Node, shape: Shape) -> View:
    view = builder.view(node.inputs[0])
    for axis, size in enumerate(shape):
        view = builder.resample(view, axis, np.arange(size)[:, None] % view.shape[axis])
    return view


def _depth_to_space(builder: Builder, node: Node, shape: Shape) -> View:
    view, side = builder.view(node.inputs[0]), node.attributes["blocksize"]
    images, _, height, width = view.shape
    if node.attributes.get("mode", "DCR") == "DCR":
        blocks = builder.reshape(view, (images, side, side, shape[1], height, width)).transposed((0, 3, 4, 1, 5, 2))
    else:
        blocks = builder.reshape(view, (images, shape[1], side, side, height, width)).transposed((0, 1, 4, 2, 5, 3))
    return builder.reshape(blocks, shape)


def _space_to_depth(builder: Builder, node: Node, shape: Shape) -> View:
    view, side = builder.view(node.inputs[0]), node.attributes["blocksize"]
    blocks = builder.reshape(view, (*view.shape[:2], shape[2], side, shape[3], side))
    axes = (0, 3, 5, 1, 2, 4) if node.attributes.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return builder.reshape(blocks.transposed(axes), shape)


def _pad(builder: Builder, node: Node, shape: Shape) -> View:
    if (mode := node.attributes.get("mode", "constant")) not in ("constant", *_PAD_MODES):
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
    if mode != "constant":
        if not view.size:
            raise Unsupported("empty tensor")
        for axis, (start, size) in enumerate(zip(before, view.shape, strict=True)):
            positions = np.pad(np.arange(size), (start, shape[axis] - size - start), _PAD_MODES[mode])
            view = builder.resample(view, axis, positions[:, None])
        return view
    value = builder.constant(node.input(2)).item() if node.input(2) else node.attributes.get("value", 0.0)
    return builder.pad(view, before, shape, value, view.order)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Pad": _pad,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
}
