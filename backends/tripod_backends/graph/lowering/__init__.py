"""Lowers a graph to steps, choosing each tensor's layout on the way."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from tripod_backends.errors import UnsupportedModel, brief
from tripod_backends.graph import activations, functions
from tripod_backends.graph.attention import fuse_attention
from tripod_backends.graph.fuse import fuse
from tripod_backends.graph.ir import Graph, Node
from tripod_backends.graph.lowering import (
    arithmetic,
    einsum,
    indexing,
    movement,
    products,
    quantising,
    reductions,
    resampling,
)
from tripod_backends.graph.lowering.builder import Builder, Unsupported
from tripod_backends.graph.quantised import spell_out
from tripod_backends.graph.static import specialise
from tripod_backends.graph.steps import Step
from tripod_backends.graph.views import View
from tripod_backends.model import Model

_RULES = {
    op: rule
    for module in (arithmetic, einsum, indexing, movement, products, reductions, resampling)
    for op, rule in module.RULES.items()
}

_MOVING = {*indexing.RULES, *movement.RULES}
# Kernels compute in floats, which is exact for moved bytes and for truth values but not for integer arithmetic.
_EXACT = {
    **dict.fromkeys(("int8", "uint8"), _MOVING | {"MaxPool", "QuantizeLinear"}),
    "bool": _MOVING | arithmetic.CONDITIONS | {"Where"},
}
_FUSED = {"Activation", "Affine", "FusedAttention", "GroupNorm", "Linear", "TransposedConv"}
# These have no rule, because they become other nodes or vanish before the rules run.
_REWRITTEN = {
    "BatchNormalization",
    "ConvTranspose",
    "Dropout",
    "GroupNormalization",
    "Identity",
    "InstanceNormalization",
}

OPERATORS = frozenset({*_RULES, *activations.OPERATORS, *functions.OPERATORS, *_REWRITTEN} - _FUSED)
"""The ONNX operators that may touch the image. Any operator may compute constants and shapes.

Tripod's own kernels also take those of `quantising`.
"""


class UnsupportedNodes(UnsupportedModel):
    """Some nodes cannot be lowered. The message lists them, and the engine adds its name and the remedy."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Program:
    """A lowered graph. Its input and its output each fill their storage, the output in row-major order."""

    steps: Sequence[Step]
    input: View
    output: View


def lower_file(model: Model, *, for_library: bool = False) -> Program:
    """Lowers a model's ONNX file to a program with its channels last.

    The program is for one image, or for one batch of a size that is wired in, and an engine repeats it.
    """
    assert model.onnx_path is not None
    try:
        proto = onnx.load(model.onnx_path)
    except Exception as error:
        raise UnsupportedModel(f"{model.onnx_path} cannot be read ({brief(error)}); copy it again") from error
    if not for_library:
        spell_out(proto)
    graph = specialise(proto, model.input.shape(model.fixed_batch or 1))
    del proto
    return lower(graph, (0, 2, 3, 1) if model.input.layout == "nchw" else None, for_library=for_library)


def lower(graph: Graph, input_order: Sequence[int] | None = None, *, for_library: bool = False) -> Program:
    """Lowers a graph to a program, and rewrites `graph` on the way.

    Raises `UnsupportedNodes` with every node that cannot be run, not only the first.

    A library such as torch pads and divides its work by itself, and has one call for attention. With `for_library` the
    steps leave those to the library, and quantised activations are refused.
    """
    fuse(graph)
    fuse_attention(graph)
    builder = Builder(graph, for_library=for_library)
    source = builder.views[graph.input] = View.new(graph.shapes[graph.input], input_order)
    refused = []
    for node in graph.nodes:
        try:
            _lower_node(builder, node)
        except Unsupported as reason:
            refused.append(f"{node.name} ({node.op}: {reason})")
            builder.views |= {name: View.new(graph.shapes[name]) for name in node.outputs if name in graph.shapes}
    if refused:
        raise UnsupportedNodes("; ".join(refused))
    builder.layer = "output"
    try:
        output = builder.dense(builder.view(graph.output))
    except Unsupported as reason:
        raise UnsupportedNodes(f"{graph.output} ({reason})") from reason
    if output.storage.fill or output.storage.size != output.size or not output.is_plain or not builder.steps:
        output = builder.copy(output)
    return Program(steps=builder.steps, input=source, output=output)


def _lower_node(builder: Builder, node: Node) -> None:
    graph, rules = builder.graph, _RULES if builder.for_library else _RULES | quantising.RULES
    if node.op not in rules:
        raise Unsupported("needs constant parameters" if node.op in OPERATORS else "no kernel")
    if any(name and name not in graph.shapes for name in (*node.inputs, node.residual)):
        return  # It follows a node that has been named already.
    shape = graph.shapes.get(node.outputs[0])
    if shape is None:
        raise Unsupported("its shape is not known at load")
    if 0 in shape or (node.op in products.RULES and any(0 in graph.shapes[name] for name in node.inputs if name)):
        raise Unsupported("empty tensor")
    dtype = graph.dtypes[node.outputs[0]]
    if dtype not in ("float32", "float16") and node.op not in _EXACT.get(dtype.name, ()):
        raise Unsupported(f"{dtype} result")
    builder.layer = node.name
    builder.views[node.outputs[0]] = rules[node.op](builder, node, shape)
