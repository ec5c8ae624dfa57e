"""Lowers the operators whose pixels are weighted sums of their input's pixels, with weights known at load."""

import numpy as np

from tripod_backends.graph import resizing
from tripod_backends.graph.ir import Node, Shape
from tripod_backends.graph.lowering.builder import Builder, Rule, Unsupported
from tripod_backends.graph.views import View


def _resize(builder: Builder, node: Node, shape: Shape) -> View:
    if not resizing.has_constant_parameters(node, builder.graph):
        raise Unsupported("needs constant parameters")
    view = builder.view(node.inputs[0])
    try:
        for each in resizing.axis_resizes(node, builder.graph):
            view = builder.resample(view, each.axis, each.positions, each.weights)
            if each.filling.any():
                view = builder.elementwise("add", view.shape, view, View.of(each.filling))
    except resizing.UnknownMode as error:
        raise Unsupported(str(error)) from error
    return view


def _col2im(builder: Builder, node: Node, shape: Shape) -> View:
    """Adds overlapping patches back into an image, one axis at a time."""
    sizes, kernel, rank = shape[2:], builder.constant(node.inputs[2]).tolist(), len(shape) - 2
    strides, dilations = (node.attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attributes.get("pads", [0] * 2 * rank)
    counts = [
        (sizes[axis] + pads[axis] + pads[rank + axis] - (kernel[axis] - 1) * dilations[axis] - 1) // strides[axis] + 1
        for axis in range(rank)
    ]
    patches = builder.reshape(builder.view(node.inputs[0]), (*shape[:2], *kernel, *counts))
    patches = patches.transposed((0, 1, *(2 + axis + part for axis in range(rank) for part in (rank, 0))))
    image = builder.reshape(patches, (*shape[:2], *(count * taps for count, taps in zip(counts, kernel, strict=True))))
    for axis in range(rank):
        taps = np.arange(kernel[axis])
        patch, gap = np.divmod(np.arange(sizes[axis])[:, None] + pads[axis] - taps * dilations[axis], strides[axis])
        covers = (gap == 0) & (patch >= 0) & (patch < counts[axis])
        positions = patch.clip(0, counts[axis] - 1) * kernel[axis] + taps
        image = builder.resample(image, 2 + axis, positions, covers.astype(np.float32))
    return image


RULES: dict[str, Rule] = {**dict.fromkeys(resizing.OPERATORS, _resize), "Col2Im": _col2im}
