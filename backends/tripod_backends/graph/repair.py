"""Edits to an ONNX model, in memory. Each says in words what it did."""

from collections.abc import Iterator, MutableSequence, Sequence

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, version_converter

from tripod_backends.errors import UnsupportedModel, brief
from tripod_backends.graph.ir import Graph
from tripod_backends.graph.signature import describe, dims_of
from tripod_backends.graph.static import default_opset, real_inputs

# ONNX Runtime guarantees nothing older than 7. A newer graph is left as it is, since conversion has its own faults.
_OLDEST_OPSET = 7
_TARGET_OPSET = 13


def modernise(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    repairs = []
    if model.functions:
        model = inliner.inline_local_functions(model)
    if (opset := default_opset(model)) < _OLDEST_OPSET:
        try:
            model = version_converter.convert_version(model, _TARGET_OPSET)
        except Exception as error:
            raise UnsupportedModel(
                f"its opset {opset} could not be upgraded ({brief(error)}); export it again with opset 13 or newer"
            ) from error
        repairs.append(f"upgraded opset {opset} to {_TARGET_OPSET}")
    inputs = real_inputs(model)
    if weights := len(model.graph.input) - len(inputs):
        _replace(model.graph.input, inputs)
        repairs.append(f"removed {weights} weights from the list of inputs")
    # Exporters stamp the newest IR version that they know, which runtimes refuse even when nothing new is used.
    model.ir_version = max(4, helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True))
    return model, repairs


def keep_only(model: onnx.ModelProto, image: str, scores: str) -> list[str]:
    """Drops every output but `scores`, and the nodes that only those outputs need."""
    graph = model.graph
    dropped = [value.name for value in graph.output if value.name != scores]
    needed, unneeded = {scores}, []
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(_reads(graph.node[index]))
        else:
            unneeded.append(index)
    if extra := [describe(value) for value in graph.input if value.name in needed and value.name != image]:
        raise UnsupportedModel(
            f"it needs {', '.join(extra)} besides the image; export it with the image as its only input"
        )
    if image not in needed:
        raise UnsupportedModel(f"its output {scores} does not depend on the image; check `output`, or export it again")
    for index in unneeded:
        del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
    if not any(node.domain == "ai.onnx.ml" for node in graph.node):
        for entry in [entry for entry in model.opset_import if entry.domain == "ai.onnx.ml"]:
            model.opset_import.remove(entry)
    _replace(graph.input, [value for value in graph.input if value.name == image])
    _replace(graph.output, [value for value in graph.output if value.name == scores])
    return [f"kept the output {scores} and dropped {', '.join(dropped)}"] if dropped else []


def add_batch_axis(model: onnx.ModelProto) -> list[str]:
    """Gives a batch axis to the input of a model that takes one image without it."""
    (image,) = model.graph.input
    inner, axes = f"{image.name}::single", f"{image.name}::axes"
    for node in model.graph.node:
        node.input[:] = [inner if name == image.name else name for name in node.input]
    if default_opset(model) >= 13:
        model.graph.initializer.append(numpy_helper.from_array(np.array([0]), axes))
        squeeze = helper.make_node("Squeeze", [image.name, axes], [inner])
    else:
        squeeze = helper.make_node("Squeeze", [image.name], [inner], axes=[0])
    model.graph.node.insert(0, squeeze)
    declare_input(model, [1, *(dims_of(image) or ())])
    return ["added a batch axis to the input"]


def declare_input(model: onnx.ModelProto, dims: Sequence[int | str | None]) -> None:
    """Declares the input's shape, and forgets the other declared shapes, which may hold the old sizes."""
    (image,), (scores,) = model.graph.input, model.graph.output
    image.CopyFrom(helper.make_tensor_value_info(image.name, image.type.tensor_type.elem_type, dims))
    scores.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]


def free_batch(model: onnx.ModelProto, graph: Graph) -> list[str]:
    """Makes each Reshape of image data follow the batch size. A guess: the caller must prove it on real runs.

    `graph` is the model specialised to the batch size that is wired in. Returns the names of the changed nodes.
    """
    batch, changed = graph.shapes[graph.input][0], []
    computed = {node.outputs[0] for node in graph.nodes if node.op == "Reshape"}
    for node in model.graph.node:
        shape = graph.shapes.get(node.output[0])
        if node.output[0] not in computed or not shape:
            continue
        axis = shape.index(batch) if batch in shape and len(shape) == 3 and shape[1] == batch != shape[0] else 0
        target = [-1 if index == axis else size for index, size in enumerate(shape)]
        node.input[1] = f"{node.output[0]}::shape"
        del node.attribute[:]
        model.graph.initializer.append(numpy_helper.from_array(np.array(target, np.int64), node.input[1]))
        changed.append(node.name or node.output[0])
    declare_input(model, ["images", *graph.shapes[graph.input][1:]])
    return changed


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for subgraph in (attribute.g, *attribute.graphs):
            yield from (value.name for value in subgraph.output)
            for inner in subgraph.node:
                yield from _reads(inner)


def _replace(field: MutableSequence[onnx.ValueInfoProto], values: list[onnx.ValueInfoProto]) -> None:
    kept = {value.name for value in values}
    for index in reversed(range(len(field))):
        if field[index].name not in kept:
            del field[index]
