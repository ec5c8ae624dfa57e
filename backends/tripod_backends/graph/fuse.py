"""Folds batch norm, scales, biases, padding, residuals and activations into the node that computes the value.

Besides `Activation` this makes four operators:

- `Linear` (x, weights [out, in], bias) works on the last axis.
- `Affine` (x, scale, shift) works on axis 1.
- `GroupNorm` (x, scale, shift) normalises `groups` groups of channels, and then scales and shifts each channel.
- `TransposedConv` (x, weights, bias) is a ConvTranspose whose weights are flipped and ordered like those of a Conv.

Like them, every Conv with constant weights ends up with a bias.
"""

import numpy as np

from tripod_backends.graph.activations import find_activations
from tripod_backends.graph.ir import NO_ACTIVATION, Array, Graph, Grid, Node

_PRODUCTS = ("Conv", "Linear", "TransposedConv")
_WEIGHTED = (*_PRODUCTS, "Affine", "GroupNorm")
_TAKES_ACTIVATION = (*_WEIGHTED, "Add", "Sub", "Mul", "Div")


def fuse(graph: Graph) -> None:
    find_activations(graph)
    for node in graph.nodes:
        if node.outputs[0] in graph.shapes:
            _make_uniform(node, graph)
    _find_group_norms(graph)
    uses = graph.uses()
    # Keyed by first output. A node that absorbs a later one moves to its place, after any residual's producer.
    kept: dict[str, Node] = {}
    for node in graph.nodes:
        for name in node.inputs[:2]:
            producer = kept.get(name)
            if producer is None or uses[name] != 1 or name not in graph.shapes:
                continue
            if _absorb_padding(node, producer, graph):
                del kept[name]
                break
            if _absorb(producer, node, graph):
                producer.outputs = node.outputs
                node = kept.pop(name)
                break
        kept[node.outputs[0]] = node
    graph.nodes = list(kept.values())
    graph.prune()


def _set_weights(node: Node, graph: Graph, weights: Array, bias: Array) -> None:
    node.inputs = [
        node.inputs[0],
        graph.add_constant(f"{node.outputs[0]}::weights", np.asarray(weights, np.float32)),
        graph.add_constant(f"{node.outputs[0]}::bias", np.asarray(bias, np.float32)),
    ]


def _make_uniform(node: Node, graph: Graph) -> None:
    if node.op == "Sum" and len(node.inputs) == 2:
        node.op = "Add"
    if len(node.inputs) < 2 or any(name and name not in graph.constants for name in node.inputs[1:]):
        return
    first, *rest = (graph.constants[name] for name in node.inputs[1:] if name) if node.inputs[1] else [np.zeros(0)]
    options = node.attributes
    grid = graph.grids.get(node.inputs[1])
    if node.op == "Conv":
        node.grid = _along(grid, first, 0)
        _set_weights(node, graph, first, rest[0] if rest else np.zeros(len(first)))
    elif node.op == "ConvTranspose":
        groups, kernel = options.get("group", 1), first.shape[2:]
        weights = first.reshape(groups, -1, *first.shape[1:]).swapaxes(1, 2).reshape(-1, len(first) // groups, *kernel)
        node.op = "TransposedConv"
        flipped = np.flip(weights, tuple(range(2, first.ndim))).copy()
        _set_weights(node, graph, flipped, rest[0] if rest else np.zeros(len(weights)))
    elif node.op in ("GroupNormalization", "InstanceNormalization"):
        channels = graph.shapes[node.inputs[0]][1]
        node.op, options["groups"] = "GroupNorm", options.get("num_groups", channels)
        # Before opset 21, GroupNormalization has a scale and a shift for each group.
        _set_weights(node, graph, *(values.repeat(channels // len(values)) for values in (first, rest[0])))
    elif node.op == "BatchNormalization" and len(node.outputs) == 1 and first.ndim == 1:
        shift, mean, variance = (value.astype(np.float64) for value in rest)
        scale = first / np.sqrt(variance + options.get("epsilon", 1e-5))
        node.op = "Affine"
        _set_weights(node, graph, scale, shift - mean * scale)
    elif node.op == "MatMul" and first.ndim == 2:
        node.op, node.grid = "Linear", _along(grid, first, 1)
        _set_weights(node, graph, first.T, np.zeros(first.shape[1]))
    elif node.op == "Gemm" and not options.get("transA"):
        weights = first if options.get("transB") else first.T
        bias = _per_channel(rest[0], 2, -1, len(weights)) if rest else np.zeros(len(weights))
        if bias is not None:
            alpha = options.get("alpha", 1.0)
            node.op, node.grid = "Linear", _scaled(_along(grid, first, 0 if options.get("transB") else 1), alpha)
            _set_weights(node, graph, weights if alpha == 1 else weights * alpha, bias * options.get("beta", 1.0))


def _find_group_norms(graph: Graph) -> None:
    """Turns an instance norm between two reshapes, which is how torch exports a group norm, into one node.

    Each reshape would otherwise move all the data.
    """
    makers = {node.outputs[0]: node for node in graph.nodes}
    for last in graph.nodes:
        norm = makers.get(last.input(0)) if last.op == "Reshape" else None
        first = makers.get(norm.inputs[0]) if norm and norm.op == "GroupNorm" else None
        if norm is None or first is None or first.op != "Reshape":
            continue
        shape, grouped = graph.shapes[first.inputs[0]], graph.shapes[first.outputs[0]]
        if graph.shapes.get(last.outputs[0]) != shape or len(shape) < 2 or shape[0] != grouped[0]:
            continue
        if shape[1] % grouped[1] == 0:
            last.op, last.inputs, last.attributes = "GroupNorm", first.inputs[:1], norm.attributes
            scale, shift = (graph.constants[name].repeat(shape[1] // grouped[1]) for name in norm.inputs[1:])
            _set_weights(last, graph, scale, shift)
    graph.prune()


def _along(grid: Grid | None, weights: Array, axis: int) -> Grid | None:
    """Returns the grid with one scale for each output channel, or None if it varies along another axis."""
    scale = _per_channel(grid.scale, weights.ndim, axis, weights.shape[axis]) if grid else None
    return Grid(scale, grid.zero) if grid and scale is not None else None


def _scaled(grid: Grid | None, factor: Array | float) -> Grid | None:
    return grid and Grid(grid.scale * factor, grid.zero)


def _per_channel(value: Array, rank: int, axis: int, channels: int) -> Array | None:
    """Returns a constant as one number for each channel, or None if it varies along another axis."""
    shape = (1,) * (rank - value.ndim) + value.shape
    return np.broadcast_to(value.reshape(-1), channels) if shape[axis] == value.size else None


def _absorb(producer: Node, node: Node, graph: Graph) -> bool:
    """Make the producer compute what `node`, its only reader, would."""
    result = producer.outputs[0]
    if producer.activation != NO_ACTIVATION or graph.shapes.get(node.outputs[0]) != graph.shapes[result]:
        return False
    if node.op == "Activation" and producer.op in _TAKES_ACTIVATION:
        producer.activation = node.activation
        return True
    if producer.op not in _WEIGHTED or producer.residual or not set(producer.inputs[1:]) <= graph.constants.keys():
        return False
    if found := _scale_and_shift(node, producer, graph):
        scale, shift = found
        weights, bias = (graph.constants.pop(name) for name in producer.inputs[1:])
        if np.any(scale != 1):
            weights = weights * np.asarray(scale, np.float32).reshape(-1, *[1] * (weights.ndim - 1))
        producer.grid = _scaled(producer.grid, scale)
        _set_weights(producer, graph, weights, bias * scale + shift)
        return True
    if node.op == "Add" and producer.op in _PRODUCTS:
        (other,) = set(node.inputs) - {result}
        if other not in graph.constants and graph.shapes[other] == graph.shapes[result]:
            producer.residual = other
            return True
    return False


def _scale_and_shift(node: Node, producer: Node, graph: Graph) -> tuple[Array, Array] | None:
    result = producer.outputs[0]
    shape = graph.shapes[result]
    axis = len(shape) - 1 if producer.op == "Linear" else 1
    if node.op == "Affine" and axis == 1:
        return graph.constants[node.inputs[1]], graph.constants[node.inputs[2]]
    if node.op not in ("Add", "Mul", "Sub", "Div") or (node.op in ("Sub", "Div") and node.inputs[0] != result):
        return None
    (other,) = set(node.inputs) - {result}
    if other not in graph.constants:
        return None
    value = _per_channel(graph.constants[other].astype(np.float32), len(shape), axis, shape[axis])
    if value is None or (node.op == "Div" and not value.all()):
        return None
    if node.op in ("Add", "Sub"):
        return np.ones_like(value), value if node.op == "Add" else -value
    return value if node.op == "Mul" else 1 / value, np.zeros_like(value)


def _absorb_padding(conv: Node, pad: Node, graph: Graph) -> bool:
    if conv.op != "Conv" or pad.op != "Pad" or conv.inputs[0] != pad.outputs[0] or pad.input(3):
        return False
    value = graph.scalar(pad.input(2)) if pad.input(2) else pad.attributes.get("value", 0)
    if value != 0 or pad.attributes.get("mode", "constant") != "constant":
        return False
    pads = np.reshape(graph.constants[pad.inputs[1]] if pad.input(1) else pad.attributes["pads"], (2, -1))
    if pads[:, :2].any() or pads.min() < 0 or conv.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    conv.inputs[0] = pad.inputs[0]
    conv.attributes |= {
        "auto_pad": "NOTSET",
        "pads": (pads[:, 2:].reshape(-1) + conv.attributes.get("pads", 0)).tolist(),
    }
    return True
