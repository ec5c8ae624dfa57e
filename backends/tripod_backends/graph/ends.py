"""Finds what a graph does to its pixels before its first layer, and to its scores after its last."""

from typing import Literal

import numpy as np

from tripod_backends.graph.ir import Graph, Node

_KEEPS_VALUES = frozenset({
    "AveragePool", "Cast", "CastLike", "Clip", "Concat", "DequantizeLinear", "Expand", "Flatten", "Gather", "MaxPool",
    "Pad", "QuantizeLinear", "Reshape", "Resize", "Round", "Slice", "Split", "Squeeze", "Tile", "Transpose",
    "Unsqueeze", "Upsample",
})  # fmt: skip
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
_COMBINES = frozenset({"Add", "Sum", "Mean", "Max", "Min", "ReduceMean", "ReduceMax", "GlobalAveragePool"})
_ACTIVATIONS = {
    **dict.fromkeys(("Softmax", "com.microsoft.QLinearSoftmax"), "softmax"),
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "com.microsoft.QLinearSigmoid"), "sigmoid"),
}

Line = tuple[float, float]
"""A factor and an offset, averaged over the channels."""


def final_activation(graph: Graph) -> str | None:
    """Returns `softmax` or `sigmoid` if the graph's scores come from one, or else None.

    The values may have been scaled, picked, joined or averaged afterwards.
    """
    kinds: dict[str, str | None] = {}
    makers = {name: node for node in graph.nodes for name in node.outputs}
    for node in graph.nodes:
        computed = [name for name in node.inputs if name and name not in graph.constants]
        kind = _ACTIVATIONS.get(node.op) or ("sigmoid" if _spells_sigmoid(node, graph, makers) else None)
        is_scaled = node.op in _ARITHMETIC and len(computed) == 1 and (node.op != "Div" or computed == node.inputs[:1])
        if not kind and (is_scaled or node.op in _KEEPS_VALUES or node.op in _COMBINES):
            found = [kinds.get(name) for name in computed]
            kind = found[0] if found and all(found) else None
        kinds |= dict.fromkeys(node.outputs, kind)
    return kinds.get(graph.output)


def _spells_sigmoid(node: Node, graph: Graph, makers: dict[str, Node]) -> bool:
    """Returns whether a node computes 1 / (1 + exp(x)). torch writes a division as a reciprocal and a product."""
    if node.op != "Reciprocal" and not (node.op == "Div" and graph.scalar(node.inputs[0]) == 1):
        return False
    total = makers.get(node.inputs[-1])
    return (
        total is not None
        and total.op == "Add"
        and any(graph.scalar(name) == 1 for name in total.inputs)
        and any(name in makers and makers[name].op == "Exp" for name in total.inputs)
    )


def expected_white(graph: Graph) -> Literal[1, 255] | None:
    """Returns the value of a white pixel if the graph normalises its pixels itself, or else None."""
    if (line := _first_scaling(graph)) is None:
        return None
    factor, offset = line
    if 0 < factor < 1 / 25 or (factor <= 2 and -offset > 50 * factor):
        return 255
    # Inception's own transform, which starts from normalised pixels, has a factor below 1.
    return 1 if factor > 100 or (0.9 < factor <= 100 and 0.1 < -offset / factor < 0.9) else None


def _first_scaling(graph: Graph) -> Line | None:
    """Returns the factor and the offset that a graph applies to its pixels before its first real layer."""
    lines: dict[str, Line] = {graph.input: (1, 0)}
    for node in graph.nodes:
        if not (known := [lines[name] for name in node.inputs if name in lines]):
            continue
        line: Line | None = (float(np.mean([each[0] for each in known])), float(np.mean([each[1] for each in known])))
        assert line is not None
        if node.op == "BatchNormalization" and all(name in graph.constants for name in node.inputs[3:5]):
            mean, variance = (float(graph.constants[name].mean()) for name in node.inputs[3:5])
            # On the pixels themselves, its statistics show what the model was trained on.
            deviation = max(variance, 1e-12) ** 0.5
            return line[0] / deviation, (line[1] - mean) / deviation
        if node.op == "DequantizeLinear" and node.inputs[0] == graph.input:
            return None
        if node.op in _KEEPS_VALUES or node.op == "Shape":
            lines |= dict.fromkeys(node.outputs if node.op != "Shape" else (), line)
        elif scaled := _scaled(node, graph, line):
            lines[node.outputs[0]] = scaled
        else:
            return line
    return None


def _scaled(node: Node, graph: Graph, line: Line) -> Line | None:
    constants = [graph.constants[name] for name in node.inputs if name in graph.constants]
    if node.op not in _ARITHMETIC or len(constants) != 1:
        return None
    if constants[0].size not in (1, 3, np.prod(graph.shapes[graph.input][1:])):  # The last is a mean image.
        return None
    value, (factor, offset) = float(constants[0].astype(np.float64).mean()), line
    if node.op in ("Sub", "Div") and node.inputs[0] in graph.constants:
        return None
    match node.op:
        case "Add":
            return factor, offset + value
        case "Sub":
            return factor, offset - value
        case "Mul":
            return factor * value, offset * value
    return (factor / value, offset / value) if value else None
