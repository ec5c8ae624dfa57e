"""Reads from a graph what its author would otherwise have to tell: the image input, the scores, and what ends them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from tripod_backends.errors import UnsupportedModel
from tripod_backends.graph.ir import Graph
from tripod_backends.graph.static import real_inputs
from tripod_backends.model import Layout

Dims = tuple[int | None, ...]

_PASS_THROUGH = frozenset(
    {"Cast", "DequantizeLinear", "Flatten", "QuantizeLinear", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
)
_SCORE_WORDS = ("logit", "prob", "score", "softmax", "pred", "class", "output")


@dataclass(frozen=True, slots=True, kw_only=True)
class DeclaredInput:
    """None stands for a size that the graph leaves open."""

    name: str
    dims: Dims
    dtype: str


def dims_of(value: onnx.ValueInfoProto) -> Dims | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)


def describe(value: onnx.ValueInfoProto) -> str:
    dims = dims_of(value)
    return f"{value.name} [{'...' if dims is None else ', '.join(str(dim or '?') for dim in dims)}]"


def image_input(model: onnx.ModelProto, wanted: str | None) -> DeclaredInput:
    inputs = real_inputs(model)
    listing = ", ".join(map(describe, inputs)) or "none"
    if wanted is not None and wanted not in [value.name for value in inputs]:
        raise UnsupportedModel(
            f"it has no input called {wanted!r}; its inputs are: {listing}. Correct the `input` setting, or remove it"
        )
    images = [value for value in inputs if wanted in (None, value.name) and len(dims_of(value) or "nchw") in (3, 4)]
    if not images or not images[0].type.HasField("tensor_type"):
        raise UnsupportedModel(f"it takes no image; its inputs are: {listing}. Tripod serves image classifiers only")
    if len(images) > 1:
        raise UnsupportedModel(f"it has several inputs that could be the image: {listing}; name one with `input`")
    dtype = helper.tensor_dtype_to_np_dtype(images[0].type.tensor_type.elem_type).name
    if dtype not in ("float32", "float16", "uint8"):
        raise UnsupportedModel(
            f"its input {describe(images[0])} is {dtype}; export it with a float32, float16 or uint8 image input"
        )
    return DeclaredInput(name=images[0].name, dims=dims_of(images[0]) or (None,) * 4, dtype=dtype)


def layouts_for(dims: Dims) -> list[Layout]:
    """The layouts that put 1 or 3 on the channel axis, or else those that leave it open."""
    axes: dict[Layout, int | None] = {"nchw": dims[-3], "nhwc": dims[-1]}
    for acceptable in ((3,), (1,), (None,)):
        if found := [layout for layout, size in axes.items() if size in acceptable]:
            return found
    return []


def score_output(model: onnx.ModelProto, wanted: str | None) -> str:
    outputs = list(model.graph.output)
    listing = ", ".join(map(describe, outputs)) or "none"
    if wanted is not None:
        if wanted not in [value.name for value in outputs]:
            raise UnsupportedModel(f"it has no output called {wanted!r}; its outputs are: {listing}. Correct `output`")
        return wanted
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
    vectors = [
        value
        for value in outputs
        if value.type.tensor_type.elem_type in floats and sum((dim or 1) > 1 for dim in (dims_of(value) or ())[1:]) <= 1
    ]
    if not vectors:
        raise UnsupportedModel(
            f"it gives no vector of scores; its outputs are: {listing}. Tripod serves classifiers and embedding models"
        )
    return _likeliest(model, vectors, listing)


def _likeliest(model: onnx.ModelProto, vectors: Sequence[onnx.ValueInfoProto], listing: str) -> str:
    makers = {name: node for node in model.graph.node for name in node.output}
    main = [value.name for value in vectors if "aux" not in value.name.lower()] or [vectors[0].name]
    tests = [[name for name in main if name in makers and makers[name].op_type == "Softmax"]]
    tests += [[name for name in main if word in name.lower()] for word in _SCORE_WORDS]
    # Features feed the scores, so an output that no node reads is the later one.
    read = {name for node in model.graph.node for name in node.input}
    tests.append([name for name in main if name not in read])
    for found in (main, *tests):
        if len(found) == 1:
            return str(found[0])
    raise UnsupportedModel(f"several of its outputs could be the scores: {listing}; name one with the `output` setting")


def final_activation(graph: Graph) -> str | None:
    """`softmax` or `sigmoid`, if one ends the graph."""
    makers = {node.outputs[0]: node for node in graph.nodes}
    node = makers.get(graph.output)
    while node and node.op in _PASS_THROUGH:
        node = makers.get(node.inputs[0])
    return node.op.lower() if node and node.op in ("Softmax", "Sigmoid") else None


def rescales_input(graph: Graph) -> bool:
    """Whether the graph starts by bringing 0..255 down itself, as Keras's Rescaling layer does."""
    name = graph.input
    for node in graph.nodes:
        if name not in node.inputs:
            continue
        constants = [graph.constants[other] for other in node.inputs if other in graph.constants]
        if node.op in ("Mul", "Div", "Sub", "Add") and constants and constants[0].size <= 3:
            size = float(np.abs(constants[0]).min())
            return 0 < size < 1 / 50 if node.op == "Mul" else size > 50
        if node.op not in {*_PASS_THROUGH, "Gather", "Slice"}:
            return False
        name = node.outputs[0]
    return False
