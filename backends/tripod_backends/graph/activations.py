"""Turns one-value functions into `Activation` nodes, including those that exporters spell out over several nodes."""

import math
from collections.abc import Callable

import numpy as np

from tripod_backends.graph.ir import Activation, Array, Graph, Node

_LARGEST = float(np.finfo(np.float32).max)

# Operator: the kernels' name for it, then its attributes with their defaults.
_SINGLE: dict[str, tuple[str, dict[str, float]]] = {
    "Abs": ("abs", {}),
    "Cos": ("cos", {}),
    "Elu": ("elu", {"alpha": 1.0}),
    "Erf": ("erf", {}),
    "Exp": ("exp", {}),
    "Gelu": ("gelu", {}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("hard_swish", {}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "Log": ("log", {}),
    "Mish": ("mish", {}),
    "Neg": ("neg", {}),
    "Reciprocal": ("reciprocal", {}),
    "Relu": ("relu", {}),
    "Selu": ("selu", {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}),
    "Sigmoid": ("sigmoid", {}),
    "Sign": ("sign", {}),
    "Sin": ("sin", {}),
    "Softplus": ("softplus", {}),
    "Sqrt": ("sqrt", {}),
    "Swish": ("silu", {"alpha": 1.0}),
    "Tanh": ("tanh", {}),
}
OPERATORS = frozenset({*_SINGLE, "Clip"})

_erf = np.vectorize(math.erf)
_POINTS = np.concatenate([np.linspace(-8, 8, 129), [-1e12, -1e4, -30, 30, 1e4, 1e12]])
_PARTS: dict[str, Callable[[Array, Activation], Array]] = {
    "clip": lambda x, a: x.clip(a.alpha, a.beta),
    "erf": lambda x, a: _erf(x),
    "hard_sigmoid": lambda x, a: (a.alpha * x + a.beta).clip(0, 1),
    "sigmoid": lambda x, a: 0.5 + 0.5 * np.tanh(x / 2),
    "softplus": lambda x, a: np.logaddexp(0, x),
    "tanh": lambda x, a: np.tanh(x),
}
_ARITHMETIC: dict[str, np.ufunc] = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Pow": np.power}
_WHOLES: dict[Activation, Array] = {
    Activation("silu", 1.0): _POINTS * (0.5 + 0.5 * np.tanh(_POINTS / 2)),
    Activation("gelu"): _POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2))),
    Activation("gelu_tanh"): _POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))),
    Activation("hard_swish"): _POINTS * (_POINTS / 6 + 0.5).clip(0, 1),
    Activation("mish"): _POINTS * np.tanh(np.logaddexp(0, _POINTS)),
}


def find_activations(graph: Graph) -> None:
    nan_tests = {node.outputs[0]: node.inputs[0] for node in graph.nodes if node.op == "IsNaN"}
    for node in graph.nodes:
        if activation := _single(node, graph):
            _become(node, node.inputs[0], activation)
        elif node.op == "Where" and nan_tests.get(node.inputs[0]) == node.inputs[2]:  # As torch exports attention.
            value = graph.scalar(node.inputs[1])
            if value is not None and graph.shapes.get(node.outputs[0]) == graph.shapes.get(node.inputs[2]):
                _become(node, node.inputs[2], Activation("replace_nan", value))
    _find_spelled_out(graph)
    graph.prune()


def _become(node: Node, source: str, activation: Activation) -> None:
    node.op, node.inputs, node.attributes, node.activation = "Activation", [source], {}, activation


def _single(node: Node, graph: Graph) -> Activation | None:
    if node.op == "Clip":
        low = graph.scalar(node.input(1)) if node.input(1) else node.attributes.get("min", -_LARGEST)
        high = graph.scalar(node.input(2)) if node.input(2) else node.attributes.get("max", _LARGEST)
        return None if low is None or high is None else Activation("clip", max(low, -_LARGEST), min(high, _LARGEST))
    if node.op == "Gelu" and node.attributes.get("approximate") == "tanh":
        return Activation("gelu_tanh")
    if node.op in _SINGLE:
        kind, defaults = _SINGLE[node.op]
        return Activation(kind, *(node.attributes.get(name, default) for name, default in defaults.items()))
    return None


def _find_spelled_out(graph: Graph) -> None:
    """Finds activations that are spelled out over several nodes.

    Every exporter spells GELU and its kin differently, so they are recognised by their values, not their form.
    """
    curves: dict[str, tuple[str, Array]] = {}
    for node in graph.nodes:
        variables = [name for name in node.inputs if graph.scalar(name) is None]
        sources = {curves[name][0] if name in curves else name for name in variables}
        if len(sources) != 1 or graph.shapes.get(node.outputs[0]) != graph.shapes.get(source := sources.pop()):
            continue
        operands = [
            curves.get(name, (source, _POINTS))[1] if name in variables else np.array(graph.scalar(name))
            for name in node.inputs
        ]
        with np.errstate(all="ignore"):
            if node.op in _ARITHMETIC:
                values = _ARITHMETIC[node.op](*operands)
            elif node.op == "Activation" and node.activation.kind in _PARTS:
                values = _PARTS[node.activation.kind](operands[0], node.activation)
            else:
                continue
        whole = next((key for key, known in _WHOLES.items() if np.allclose(values, known, rtol=1e-6, atol=1e-6)), None)
        if whole:
            _become(node, source, whole)
        else:
            curves[node.outputs[0]] = source, values
