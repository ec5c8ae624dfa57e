"""Brings quantised graphs to one form: float operators between QuantizeLinear and DequantizeLinear."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper

from tripod_backends.graph.ir import Graph, Grid, Node

# Operator: its float form, where each operand starts (followed by scale and zero point), and the result's scale.
_PACKED: dict[str, tuple[str, Sequence[int], int]] = {
    "QGemm": ("Gemm", (0, 3), 7),
    "QLinearAdd": ("Add", (0, 3), 6),
    "QLinearAveragePool": ("AveragePool", (0,), 3),
    "QLinearConcat": ("Concat", range(2, 1 << 16, 3), 0),
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,), 3),
    "QLinearLeakyRelu": ("LeakyRelu", (0,), 3),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "QLinearMul": ("Mul", (0, 3), 6),
    "QLinearSigmoid": ("Sigmoid", (0,), 3),
}
_BIASES = {"QGemm": 6, "QLinearConv": 8}


def spell_out(model: onnx.ModelProto) -> None:
    """Replaces the operators that take and give integers, which ONNX Runtime calls the QOperator format."""
    nodes = [each for node in model.graph.node for each in _spelled_out(node)]
    if len(nodes) != len(model.graph.node):
        copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del model.graph.node[:]
        model.graph.node.extend(copies)


def _spelled_out(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if node.op_type not in _PACKED or options.pop("channels_last", 0):
        yield node
        return
    op, starts, result = _PACKED[node.op_type]
    name, given, operands = node.name or node.output[0], [*node.input, *[""] * 9], []
    for start in (start for start in starts if given[min(start, len(given) - 1)]):
        operands.append(f"{node.output[0]}::{start}")
        by_column = op == "MatMul" or (op == "Gemm" and not options.get("transB"))
        yield helper.make_node("DequantizeLinear", given[start : start + 3], operands[-1:], axis=-1 if by_column else 0)
    if node.op_type in _BIASES and (bias := given[_BIASES[node.op_type]]):
        scale = f"{node.output[0]}::bias_scale"
        operands.append(f"{node.output[0]}::float_bias")
        yield helper.make_node("Mul", [given[1], given[4]], [scale])
        yield helper.make_node("DequantizeLinear", [bias, scale], operands[-1:], axis=-1)
        if op == "Gemm":
            options["beta"] = options.get("alpha", 1.0)  # QGemm's alpha scales its bias too.
    real = f"{node.output[0]}::real" if given[result] else node.output[0]
    yield helper.make_node(op, operands, [real], name, **options)
    if given[result]:
        yield helper.make_node("QuantizeLinear", [real, *given[result : result + 2]], node.output, f"{name}::rounding")


def dequantise_constant(node: Node, graph: Graph) -> bool:
    """Computes a DequantizeLinear of plain integer constants, and notes the grid that the result lies on."""
    if any(name and name not in graph.constants for name in node.inputs) or node.attributes.get("block_size"):
        return False
    values, scale = (graph.constants[name] for name in node.inputs[:2])
    if values.dtype not in ("int8", "uint8", "int32"):
        return False
    zero = graph.constants[node.input(2)].astype(np.int32) if node.input(2) else np.zeros((), np.int32)
    after = values.ndim - 1 - node.attributes.get("axis", 1) % max(1, values.ndim)
    scale, zero = (each.reshape((-1, *[1] * after) if each.size > 1 else ()) for each in (scale, zero))
    graph.add_constant(node.outputs[0], np.asarray((values - zero).astype(np.float32) * scale, scale.dtype))
    if values.itemsize == 1 and zero.min() == zero.max():
        graph.grids[node.outputs[0]] = Grid(scale.astype(np.float32), signed_zero(int(zero.min()), values.dtype.name))
    return True


def signed_zero(zero: int, dtype: str) -> int:
    """Returns a zero point as int8. Every tensor is kept as int8, which all dot product instructions take."""
    return zero - 128 if dtype == "uint8" else zero
