"""Joins attention's two products and its softmax into one `FusedAttention` node (queries, transposed keys, values).

Its attributes are `scale`, and `mask`: a constant that is added to the scaled scores, or None.
"""

import numpy as np

from tripod_backends.graph.ir import NO_ACTIVATION, Array, Graph, Node


def fuse_attention(graph: Graph) -> None:
    """Fuses each attention in a graph that `fuse` has already been through.

    Attention of any other form stays as separate nodes, which give the same result.
    """
    uses = graph.uses()
    # Only a value with one reader can vanish into the new node.
    makers = {node.outputs[0]: node for node in graph.nodes if uses[node.outputs[0]] == 1}
    if all(name in graph.shapes for node in graph.nodes for name in (*node.inputs, node.outputs[0]) if name):
        for node in graph.nodes:
            if node.op == "MatMul":
                _fuse_into(node, makers, graph)
        graph.prune()


def _fuse_into(last: Node, makers: dict[str, Node], graph: Graph) -> None:
    softmax = makers.get(last.inputs[0])
    # torch guards against a row that is wholly masked, and such a mask is ruled out below.
    while softmax and (softmax.op == "Cast" or (softmax.op, softmax.activation.kind) == ("Activation", "replace_nan")):
        softmax = makers.get(softmax.inputs[0])
    if softmax is None or softmax.op != "Softmax":
        return
    shape = graph.shapes[softmax.inputs[0]]
    if len(shape) < 3 or softmax.attributes.get("axis", -1 if graph.opset >= 13 else 1) % len(shape) != len(shape) - 1:
        return
    first, scale, mask = _scores(softmax.inputs[0], makers, graph)
    if first is None or graph.shapes[first.outputs[0]] != shape:
        return
    if mask is not None and not np.isfinite(mask).any(axis=-1).all():
        return
    (queries, query_scale), (keys, key_scale) = (_unscaled(name, makers, graph) for name in first.inputs)
    inputs = [queries, keys, last.inputs[1]]
    if all(graph.shapes[name][:-2] == shape[:-2] for name in inputs):
        last.op, last.inputs = "FusedAttention", inputs
        last.attributes = {"scale": scale * query_scale * key_scale, "mask": mask}


def _scores(name: str, makers: dict[str, Node], graph: Graph) -> tuple[Node | None, float, Array | None]:
    """Returns the product behind the tensor `name`, and the scale and the mask that are applied to it."""
    name, scale = _unscaled(name, makers, graph)
    node, shape = makers.get(name), graph.shapes[name]
    if node is None or node.activation != NO_ACTIVATION:
        return None, 1, None
    if node.op == "MatMul":
        return node, scale, None
    computed = [each for each in node.inputs if each not in graph.constants]
    if node.op not in ("Add", "Cast", "Reshape") or len(computed) != 1:
        return None, 1, None
    if node.op == "Add" and graph.shapes[computed[0]] != shape:
        return None, 1, None
    product, inner_scale, mask = _scores(computed[0], makers, graph)
    mask = None if mask is None else mask.reshape(shape)
    if node.op == "Add" and (addend := graph.constants[node.inputs[node.inputs[0] == computed[0]]]).any():
        mask = np.broadcast_to(addend, shape) + (0 if mask is None else mask)
    return product, scale * inner_scale, None if mask is None else mask * scale


def _unscaled(name: str, makers: dict[str, Node], graph: Graph) -> tuple[str, float]:
    """Returns the tensor that `name` is a positive multiple of, and the factor."""
    node = makers.get(name)
    if node and node.op in ("Mul", "Div") and node.activation == NO_ACTIVATION:
        for value, constant in (node.inputs, node.inputs[::-1])[: 2 if node.op == "Mul" else 1]:
            if (factor := graph.scalar(constant) or 0) > 0 and graph.shapes[value] == graph.shapes[name]:
                source, inner = _unscaled(value, makers, graph)
                return source, inner * (factor if node.op == "Mul" else 1 / factor)
    return name, 1.0
