"""Replaces operators that ONNX defines as functions of simpler operators by those definitions."""

from collections.abc import Mapping

import onnx
from onnx import helper, inliner

OPERATORS = frozenset({
    "Attention", "MeanVarianceNormalization", "ReduceL1", "ReduceSumSquare", "RMSNormalization", "RotaryEmbedding",
    "Softsign",
})  # fmt: skip


def definition(node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto], opset: int) -> list[onnx.NodeProto] | None:
    """Returns the nodes that compute what `node` does, or None if ONNX has no definition of it for this opset."""
    inputs = [helper.make_value_info(name, kind) for name, kind in types.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([node], "function", inputs, outputs), opset_imports=[helper.make_opsetid("", opset)]
    )
    nodes = list(
        inliner.inline_selected_functions(model, [("", node.op_type)], inline_schema_functions=True).graph.node
    )
    if any(each.op_type == node.op_type for each in nodes):
        return None
    outer = {"", *node.input, *node.output}
    for each in nodes:
        each.name = node.name or node.output[0]
        for names in (each.input, each.output):
            names[:] = [name if name in outer else f"{node.output[0]}::{name}" for name in names]
    return nodes
