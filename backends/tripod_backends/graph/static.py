"""Specialises an ONNX model to one input shape: infers every shape, and computes all that the input does not touch."""

import math
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tripod_backends.graph import functions, resizing
from tripod_backends.graph.ir import Array, Graph, Node, Shape
from tripod_backends.graph.quantised import dequantise_constant

_RANDOM = frozenset({"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"})
# Shape inference needs the values of shapes, axes and pads. Copying weights to it would only cost time.
_SMALL = 64


def specialise(model: onnx.ModelProto, input_shape: Shape) -> Graph:
    """Returns the graph of a model for one input shape. The model must have one input, and its first output is kept."""
    return _Specialiser(model, input_shape).run()


def default_opset(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)


def real_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Returns a model's inputs without its weights, which old exporters list as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


class _Specialiser:
    def __init__(self, model: onnx.ModelProto, input_shape: Shape) -> None:
        (image,) = real_inputs(model)
        self._graph = Graph(input=image.name, output=model.graph.output[0].name, opset=default_opset(model))
        self._graph.shapes[image.name] = input_shape
        self._graph.dtypes[image.name] = helper.tensor_dtype_to_np_dtype(image.type.tensor_type.elem_type)
        self._pending: deque[onnx.NodeProto] = deque()
        self._aliases: dict[str, str] = {}
        self._enter(model.graph)

    def _enter(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self._graph.add_constant(tensor.name, numpy_helper.to_array(tensor))
        self._pending.extendleft(reversed(graph.node))

    def run(self) -> Graph:
        while self._pending:
            self._visit(self._pending.popleft())
        self._graph.output = self._aliases.get(self._graph.output, self._graph.output)
        self._graph.prune()
        return self._graph

    def _visit(self, proto: onnx.NodeProto) -> None:
        graph = self._graph
        node = Node(
            op=proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}",
            name=proto.name or proto.output[0],
            inputs=[self._aliases.get(name, name) for name in proto.input],
            outputs=list(proto.output),
            attributes={attribute.name: _value(attribute) for attribute in proto.attribute},
        )
        if node.op == "Identity" or (node.op == "Dropout" and not graph.scalar(node.input(2))):
            self._aliases[node.outputs[0]] = node.inputs[0]
        elif node.op == "If" and node.inputs[0] in graph.constants:
            branch = node.attributes["then_branch" if graph.scalar(node.inputs[0]) else "else_branch"]
            for inner, outer in zip(branch.output, node.outputs, strict=True):
                self._pending.appendleft(helper.make_node("Identity", [inner.name], [outer]))
            self._enter(branch)
        elif node.op == "DequantizeLinear" and dequantise_constant(node, graph):
            pass
        elif (values := self._computed(node, proto)) is not None:
            for name, value in zip(node.outputs, values, strict=False):
                graph.add_constant(name, value)
        elif node.op in functions.OPERATORS and (parts := self._definition(node, proto)):
            self._pending.extendleft(reversed(parts))
        else:
            graph.nodes.append(node)
            self._infer(node, proto)

    def _computed(self, node: Node, proto: onnx.NodeProto) -> list[Array] | None:
        graph = self._graph
        if node.op == "Constant" and "value" in node.attributes:
            return [node.attributes["value"]]
        if node.op in ("Shape", "Size") and node.inputs[0] in graph.shapes:
            shape = graph.shapes[node.inputs[0]][node.attributes.get("start") : node.attributes.get("end")]
            return [np.array(shape if node.op == "Shape" else math.prod(shape), np.int64)]
        feeds = {old: graph.constants.get(new) for old, new in zip(proto.input, node.inputs, strict=True) if old}
        if node.op == "CastLike" and node.inputs[1] in graph.dtypes:
            feeds[proto.input[1]] = np.zeros((), graph.dtypes[node.inputs[1]])
        if node.op in _RANDOM or any(value is None for value in feeds.values()):
            return None
        if node.op in resizing.OPERATORS and graph.dtypes[node.inputs[0]].kind == "f":
            self._infer(node, proto)
            with suppress(resizing.UnknownMode):
                return [resizing.resized_constant(node, graph)] if node.outputs[0] in graph.shapes else None
        from onnx.reference import ReferenceEvaluator  # Slow to import, and many graphs never get here.

        try:
            return [np.asarray(value) for value in ReferenceEvaluator(proto, opsets={"": graph.opset}).run(None, feeds)]
        except Exception:  # It stays a node, and whoever cannot run it will name it.
            return None

    def _types(self, node: Node, proto: onnx.NodeProto) -> dict[str, onnx.TypeProto] | None:
        """Returns the type of each input, under the name that `proto` uses, or None if any shape is unknown."""
        graph = self._graph
        if any(name and name not in graph.shapes for name in node.inputs):
            return None
        return {
            old: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(graph.dtypes[new]), graph.shapes[new])
            for old, new in zip(proto.input, node.inputs, strict=True)
            if old
        }

    def _definition(self, node: Node, proto: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        types = self._types(node, proto)
        return None if types is None else functions.definition(proto, types, self._graph.opset)

    def _infer(self, node: Node, proto: onnx.NodeProto) -> None:
        graph = self._graph
        if (types := self._types(node, proto)) is None:
            return
        if node.op == "GroupNormalization":  # ONNX has no shape inference for it.
            graph.shapes[node.outputs[0]] = graph.shapes[node.inputs[0]]
            graph.dtypes[node.outputs[0]] = graph.dtypes[node.inputs[0]]
            return
        data = {
            old: numpy_helper.from_array(graph.constants[new], old)
            for old, new in zip(proto.input, node.inputs, strict=True)
            if new in graph.constants and graph.constants[new].size <= _SMALL
        }
        try:
            schema = onnx.defs.get_schema(node.op, graph.opset)
            found = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=[helper.make_opsetid("", graph.opset)]
            )
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return
        for name, kind in found.items():
            tensor = kind.tensor_type
            if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
                graph.shapes[name] = tuple(dim.dim_value for dim in tensor.shape.dim)
                graph.dtypes[name] = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if node.op in resizing.OPERATORS and node.outputs[0] in graph.shapes:
            graph.shapes[node.outputs[0]] = resizing.resized_shape(node, graph, graph.shapes[node.outputs[0]])
        if node.attributes.get("ceil_mode") and node.outputs[0] in graph.shapes:
            graph.shapes[node.outputs[0]] = _without_empty_windows(node, graph)


def _without_empty_windows(node: Node, graph: Graph) -> Shape:
    """Returns a pool's shape without a last window that would start in the padding.

    Runtimes drop that window, but shape inference before opset 22 keeps it.
    """
    before, after = graph.shapes[node.inputs[0]], graph.shapes[node.outputs[0]]
    rank = len(before) - 2
    strides, pads = node.attributes.get("strides", [1] * rank), node.attributes.get("pads", [0] * rank)
    most = [-(-(size + pad) // stride) for size, pad, stride in zip(before[2:], pads, strides, strict=False)]
    return (*after[:2], *map(min, after[2:], most))


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
