"""Lowers Einsum to matrix products and sums, taking its operands two at a time."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

from tripod_backends.graph.ir import Node, Shape
from tripod_backends.graph.lowering.builder import Builder, Rule, Unsupported
from tripod_backends.graph.lowering.products import product
from tripod_backends.graph.lowering.reductions import reduced
from tripod_backends.graph.views import View

_Operand = tuple[View, str]
"""A view, and one distinct label for each of its axes."""


def _einsum(builder: Builder, node: Node, shape: Shape) -> View:
    views = [builder.view(name) for name in node.inputs]
    left, arrow, right = node.attributes["equation"].replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    (result, labels), *rest = (_labelled(view, term) for view, term in zip(views, left.split(","), strict=True))
    wanted = _spelled_out(right, len(shape))
    while rest:
        other = rest.pop(0)
        result, labels = _contracted(builder, (result, labels), other, wanted + "".join(own for _, own in rest))
    result = _arranged(builder, _summed(builder, (result, labels), wanted), *wanted)
    if result.shape != shape:  # Shape inference takes a label's size from the first operand that has it.
        raise Unsupported("an axis of its result is broadcast from size 1 in an earlier operand")
    return result


def _spelled_out(term: str, rank: int) -> str:
    """Returns the term with "..." replaced by a label for each axis.

    The new labels are not letters, and are aligned from the right.
    """
    count = rank - len(term.replace("...", ""))
    return term.replace("...", "".join(map(chr, range(count, 0, -1))))


def _labelled(view: View, term: str) -> _Operand:
    """Pairs a view with its labels.

    Axes of size 1 are dropped, so that they broadcast, and a repeated label becomes one axis along the diagonal.
    """
    sizes: dict[str, int] = {}
    strides: dict[str, int] = {}
    for label, size, stride in zip(_spelled_out(term, len(view.shape)), view.shape, view.strides, strict=True):
        if size > 1:
            sizes[label], strides[label] = size, strides.get(label, 0) + stride
    return replace(view, shape=tuple(sizes.values()), strides=tuple(strides.values())), "".join(sizes)


def _summed(builder: Builder, operand: _Operand, kept: Collection[str]) -> _Operand:
    """Sums an operand over every axis whose label is not in `kept`."""
    view, labels = operand
    if not (axes := [axis for axis, label in enumerate(labels) if label not in kept]):
        return operand
    shape = tuple(size for axis, size in enumerate(view.shape) if axis not in axes)
    return reduced(builder, "sum", view, axes, shape), "".join(label for label in labels if label in kept)


def _arranged(builder: Builder, operand: _Operand, *groups: Iterable[str]) -> View:
    """Reshapes an operand to one axis for each group of labels."""
    view, labels = operand
    axes = [[labels.index(label) for label in group if label in labels] for group in groups]
    shape = tuple(math.prod(view.shape[axis] for axis in group) for group in axes)
    return builder.reshape(view.transposed([axis for group in axes for axis in group]), shape)


def _contracted(builder: Builder, first: _Operand, second: _Operand, kept: str) -> _Operand:
    """Multiplies two operands, and sums over every label that is not in `kept`."""
    first, second = _summed(builder, first, kept + second[1]), _summed(builder, second, kept + first[1])
    shared = [label for label in first[1] if label in second[1]]
    batch, depth = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in own if label not in shared] for _, own in (first, second))
    x, b = _arranged(builder, first, batch, rows, depth), _arranged(builder, second, batch, depth, columns)
    sizes = dict(zip(first[1] + second[1], first[0].shape + second[0].shape, strict=True))
    labels = "".join(batch + rows + columns)
    return builder.reshape(product(builder, x, b), tuple(sizes[label] for label in labels)), labels


RULES: dict[str, Rule] = {"Einsum": _einsum}
