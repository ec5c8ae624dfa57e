"""Lowers a graph to steps, choosing each tensor's layout on the way."""

from collections.abc import Sequence
from dataclasses import dataclass

from tripod_backends.errors import UnsupportedModel
from tripod_backends.graph import activations
from tripod_backends.graph.fuse import fuse
from tripod_backends.graph.ir import Graph, Node
from tripod_backends.graph.lowering import arithmetic, movement, products, reductions
from tripod_backends.graph.lowering.builder import Builder, Unsupported
from tripod_backends.graph.steps import Step
from tripod_backends.graph.views import View

_RULES = {**arithmetic.RULES, **movement.RULES, **products.RULES, **reductions.RULES}

OPERATORS = frozenset(
    {*_RULES, *activations.OPERATORS, "BatchNormalization", "Dropout", "Identity"} - {"Activation", "Affine", "Linear"}
)
"""The ONNX operators that may touch the image. Any operator may compute constants and shapes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Program:
    """The input and the output each fill their storage, the output in row-major order."""

    steps: Sequence[Step]
    input: View
    output: View


def lower(graph: Graph, input_order: Sequence[int] | None = None) -> Program:
    """Rewrites `graph`. Raises `UnsupportedModel` with every node that cannot be run, not only the first."""
    fuse(graph)
    builder = Builder(graph)
    source = builder.views[graph.input] = View.new(graph.shapes[graph.input], input_order)
    refused = []
    for node in graph.nodes:
        try:
            _lower_node(builder, node)
        except Unsupported as reason:
            refused.append(f"{node.name} ({node.op}: {reason})")
            builder.views |= {name: View.new(graph.shapes[name]) for name in node.outputs if name in graph.shapes}
    if refused:
        raise UnsupportedModel("; ".join(refused))
    builder.layer = "output"
    try:
        output = builder.dense(builder.view(graph.output))
    except Unsupported as reason:
        raise UnsupportedModel(f"{graph.output} ({reason})") from reason
    if output.storage.fill or output.storage.size != output.size or not builder.steps:
        output = builder.copy(output)
    return Program(steps=builder.steps, input=source, output=output)


def _lower_node(builder: Builder, node: Node) -> None:
    graph = builder.graph
    if node.op not in _RULES:
        raise Unsupported("needs constant parameters" if node.op in OPERATORS else "no kernel")
    if any(name and name not in graph.shapes for name in (*node.inputs, node.residual)):
        return  # It follows a node that has been named already.
    shape = graph.shapes.get(node.outputs[0])
    if shape is None:
        raise Unsupported("its shape is not known at load")
    if 0 in shape or (node.op in products.RULES and any(0 in graph.shapes[name] for name in node.inputs if name)):
        raise Unsupported("empty tensor")
    dtype = graph.dtypes[node.outputs[0]]
    # Every tensor is held as float32, which is exact for moved bytes but not for integer arithmetic.
    if dtype not in ("float32", "float16") and not (dtype == "uint8" and node.op in movement.RULES):
        raise Unsupported(f"{dtype} result")
    builder.layer = node.name
    builder.views[node.outputs[0]] = _RULES[node.op](builder, node, shape)
