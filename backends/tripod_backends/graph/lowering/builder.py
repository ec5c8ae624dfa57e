"""What the lowering rules share: the steps so far, and the view of each tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tripod_backends.graph.ir import NO_ACTIVATION, Activation, Array, Graph, Node, Shape
from tripod_backends.graph.steps import Conv, Map, Step
from tripod_backends.graph.views import Storage, View

MOST_AXES = 6


class Unsupported(Exception):
    """Why one node cannot be lowered, in a few words."""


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
        """A list that old opsets give as an attribute and new ones as an input."""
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
        if sum(size > 1 for size in into.shape) > MOST_AXES:
            raise Unsupported(f"more than {MOST_AXES} axes")
        x, *rest = (operand.broadcast(into.shape) for operand in operands)
        b, c = [*rest, None, None][:2]
        return self.add(Map(layer=self.layer, op=op, x=x, b=b, c=c, y=into, activation=activation))

    def elementwise(self, op: str, shape: Shape, *operands: View, activation: Activation = NO_ACTIVATION) -> View:
        """The result takes the layout of the largest computed operand, so nothing is transposed needlessly."""
        lead = max(operands, key=lambda view: (view.storage.fill is None, view.size))
        order = lead.broadcast(shape).order if lead.size > 1 else None
        return self.map(op, *operands, into=View.new(shape, order), activation=activation)

    def copy(self, view: View, order: Sequence[int] | None = None) -> View:
        return self.map("copy", view, into=View.new(view.shape, order))

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """The view itself if it is already laid out in `order`, else a copy that is."""
        return view if view.is_dense(order) else self.copy(view, order)

    def reshape(self, view: View, shape: Shape) -> View:
        result = view.reshaped(shape) or self.copy(view, view.order_for_reshape(shape)).reshaped(shape)
        assert result is not None
        return result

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
