"""Tripod's own form of a graph, in which every shape is known and every constant is computed."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Array = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Activation:
    """A function of one value. `kind` is one of those in the kernels' `activate`."""

    kind: str = "none"
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def rectifies(self) -> bool:
        return self.kind == "relu" or (self.kind == "clip" and self.alpha == 0)


NO_ACTIVATION = Activation()


@dataclass(frozen=True, slots=True, eq=False)
class Grid:
    """The values that quantised weights lie on: (an int8 - `zero`) * `scale`. The scale broadcasts to the weights."""

    scale: Array
    zero: int


@dataclass(slots=True, kw_only=True)
class Node:
    """An ONNX node, or one that fusion made. `residual` is added to the result, and then `activation` applied.

    `grid` is that of its weights, with one scale for each output channel.
    """

    op: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    residual: str = ""
    activation: Activation = NO_ACTIVATION
    grid: Grid | None = None

    def input(self, index: int) -> str:
        """Returns the name of an optional input, or an empty string if the input is absent."""
        return self.inputs[index] if index < len(self.inputs) else ""


@dataclass(slots=True, kw_only=True)
class Graph:
    """A graph's nodes, constants and shapes.

    A tensor is missing from `shapes` only when its shape depends on data or on an unknown operator.
    """

    input: str
    output: str
    opset: int
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    dtypes: dict[str, np.dtype[Any]] = field(default_factory=dict)
    grids: dict[str, Grid] = field(default_factory=dict)

    def add_constant(self, name: str, value: Array) -> str:
        self.constants[name], self.shapes[name], self.dtypes[name] = value, value.shape, value.dtype
        return name

    def scalar(self, name: str) -> float | None:
        value = self.constants.get(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    def uses(self) -> Counter[str]:
        return Counter([self.output, *(name for node in self.nodes for name in (*node.inputs, node.residual))])

    def prune(self) -> None:
        """Drop the nodes and constants that the output does not depend on."""
        needed, kept = {self.output}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                kept.append(node)
                needed.update(filter(None, (*node.inputs, node.residual)))
        self.nodes = kept[::-1]
        self.constants = {name: value for name, value in self.constants.items() if name in needed}

    def weight_bytes(self) -> int:
        return sum(4 * value.size for value in self.constants.values())

    def peak_activation_bytes(self) -> int:
        """Returns the most bytes of fp32 activations that are alive at once when the nodes run in order."""
        uses, live, peak = self.uses(), {self.input}, 0
        for node in self.nodes:
            live.update(node.outputs)
            peak = max(peak, sum(4 * math.prod(self.shapes.get(name, ())) for name in live))
            uses.subtract(node.inputs)
            live = {name for name in live if uses[name] > 0}
        return peak
