"""What the lowering rules share: the steps so far, and the view of each tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tripod_backends.graph.ir import NO_ACTIVATION, Activation, Array, Graph, Node, Shape
from tripod_backends.graph.steps import Conv, Map, Resample, Step
from tripod_backends.graph.views import Storage, View, merged_axes

MOST_AXES = 6
# Kernels read positions as float32, which holds every whole number up to this one.
_LONGEST_RESAMPLED = 1 << 24


class Unsupported(Exception):
    """One node cannot be lowered. The message says why, in a few words."""


class Builder:
    def __init__(self, graph: Graph, *, for_library: bool) -> None:
        self.graph = graph
        self.for_library = for_library
        self.views: dict[str, View] = {}
        self.steps: list[Step] = []
        self.layer = ""
        self._rectified: set[Storage] = set()

    def view(self, name: str) -> View:
        if name not in self.views:
            if name not in self.graph.constants:
                raise Unsupported(f"{name} is a secondary output, which is not computed")
            self.views[name] = View.of(self.graph.constants[name])
        return self.views[name]

    def constant(self, name: str) -> Array:
        if name not in self.graph.constants:
            raise Unsupported(f"{name} must be a constant")
        return self.graph.constants[name]

    def integers(self, node: Node, attribute: str, index: int) -> list[int] | None:
        """Returns a list that old opsets give as an attribute and new opsets as an input."""
        values = self.constant(node.input(index)) if node.input(index) else node.attributes.get(attribute)
        return None if values is None else [int(value) for value in values]

    def add(self, step: Step) -> View:
        if isinstance(step, Conv):
            step = replace(step, rectified=step.x.storage in self._rectified)
        if isinstance(step, Conv | Map) and step.activation.rectifies:
            self._rectified.add(step.y.storage)
        self.steps.append(step)
        return step.y

    def map(self, op: str, *operands: View, into: View, activation: Activation = NO_ACTIVATION) -> View:
        x, *rest = (operand.broadcast(into.shape) for operand in operands)
        walked = [view.transposed(into.order) for view in (into, x, *rest)]
        if len(merged_axes(walked[0].shape, [view.strides for view in walked])[0]) > MOST_AXES:
            # The kernel walks no more axes than that, so each position of the shortest axis gets a step of its own.
            size, axis = min((size, axis) for axis, size in enumerate(into.shape) if size > 1)
            for index in range(size):
                part, *parts = (view.sliced(axis, index, 1) for view in (into, x, *rest))
                self.map(op, *parts, into=part, activation=activation)
            return into
        b, c = [*rest, None, None][:2]
        return self.add(Map(layer=self.layer, op=op, x=x, b=b, c=c, y=into, activation=activation))

    def elementwise(self, op: str, shape: Shape, *operands: View, activation: Activation = NO_ACTIVATION) -> View:
        """Adds an elementwise step.

        Its result takes the layout of the largest computed operand, so that nothing is transposed needlessly.
        """
        lead = max(operands, key=lambda view: (view.storage.fill is None, view.size))
        order = lead.broadcast(shape).order if lead.size > 1 else None
        return self.map(op, *operands, into=View.new(shape, order), activation=activation)

    def copy(self, view: View, order: Sequence[int] | None = None) -> View:
        return self.map("copy", view, into=View.new(view.shape, order))

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """Returns the view itself if it is already laid out in `order`, or else a copy that is."""
        return view if view.is_dense(order) else self.copy(view, order)

    def reshape(self, view: View, shape: Shape) -> View:
        result = view.reshaped(shape) or self.copy(view, view.order_for_reshape(shape)).reshaped(shape)
        assert result is not None
        return result

    def join(self, parts: Sequence[View], axis: int) -> View:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        result, start = View.new(tuple(shape), max(parts, key=lambda part: part.size).order), 0
        for part in parts:
            if part.size:
                self.map("copy", part, into=result.sliced(axis, start, part.shape[axis]))
            start += part.shape[axis]
        return result

    def resample(self, view: View, axis: int, positions: Array, weights: Array | None = None) -> View:
        """Replace an axis by weighted sums of its `positions`, which are [results, taps]. Weights default to 1."""
        weights = np.ones(positions.shape) if weights is None else weights
        if positions.shape[1] == 1 and (weights == 1).all():
            steps = np.unique(np.diff(positions[:, 0])).tolist() or [1]
            if len(steps) == 1:
                return view.sliced(axis, int(positions[0, 0]), len(positions), steps[0])
        if view.shape[axis] > _LONGEST_RESAMPLED:
            raise Unsupported(f"an axis of more than {_LONGEST_RESAMPLED} values")
        order = view.order
        step = Resample(
            layer=self.layer,
            x=self.dense(view, order),
            y=View.new((*view.shape[:axis], len(positions), *view.shape[axis + 1 :]), order),
            count=view.shape[axis],
            inner=math.prod(view.shape[other] for other in order[order.index(axis) + 1 :]),
            positions=positions,
            weights=weights,
        )
        return self.add(step)

    def pad(self, view: View, before: Sequence[int], shape: Shape, value: float, order: Sequence[int]) -> View:
        result = inside = self.map("copy", View.of(value), into=View.new(shape, order))
        for axis, start in enumerate(before):
            inside = inside.sliced(axis, start, view.shape[axis])
        self.map("copy", view, into=inside)
        return result


Rule = Callable[[Builder, Node, Shape], View]
"""Adds the steps for a node whose first output has the given shape, and returns that output."""


def channels_last(rank: int) -> Shape:
    return 0, *range(2, rank), 1
