"""Gives a graph the two ends that adapters expect: a batch of images going in, and float scores coming out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tripod.models.input_span import SPAN, span_of, usual_range
from tripod.models.metadata import ImportOptions
from tripod_backends import UnsupportedModel
from tripod_backends.toolkit.onnx_files import signature

_ML = "ai.onnx.ml"
_MOVES = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})
# Which input is the scale of an operator's quantised result. Its zero point follows.
_RESULT_SCALES = {
    "QuantizeLinear": 1,
    "QLinearSoftmax": 3,
    "QLinearSigmoid": 3,
    "QLinearGlobalAveragePool": 3,
    "QLinearConv": 6,
    "QLinearMatMul": 6,
    "QLinearAdd": 6,
    "QLinearMul": 6,
    "QGemm": 7,
}
# A shorter row of numbers is more likely a table's than an image's.
_LEAST_FLAT_SIDE = 8


@dataclass(slots=True)
class Edges:
    """The result of adapting a graph's input and output.

    It holds the repairs made, the settings that came to light, and the graph's own shape for one image if that was
    changed.
    """

    repairs: list[str] = field(default_factory=list)
    hints: dict[str, Any] = field(default_factory=dict)
    own_shape: list[int] | None = None


class _Editor:
    """Finds, renames and adds the nodes of an ONNX graph."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.graph = model, model.graph
        self.makers = {name: node for node in self.graph.node for name in node.output}

    def constant(self, name: str) -> np.ndarray | None:
        tensors = [each for each in self.graph.initializer if each.name == name]
        if (node := self.makers.get(name)) and node.op_type == "Constant":
            tensors = [each.t for each in node.attribute if each.name == "value"]
        return numpy_helper.to_array(tensors[0]) if tensors else None

    def add_constant(self, name: str, value: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def source(self, name: str, through: frozenset[str] = _MOVES) -> onnx.NodeProto | None:
        while (node := self.makers.get(name)) and node.op_type in through:
            name = node.input[0]
        return node

    def reader(self, name: str, through: frozenset[str] = _MOVES) -> onnx.NodeProto | None:
        node = next((each for each in self.graph.node if name in each.input and each.op_type != "Shape"), None)
        return self.reader(node.output[0], through) if node and node.op_type in through else node

    def rename(self, name: str) -> str:
        inner = f"{name}::own"
        for node in self.graph.node:
            node.input[:] = [inner if each == name else each for each in node.input]
            node.output[:] = [inner if each == name else each for each in node.output]
        for stale in [each for each in self.graph.value_info if each.name == name]:
            self.graph.value_info.remove(stale)
        return inner


def _attribute(node: onnx.NodeProto, *names: str) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name in names), None)


def adapt(model: onnx.ModelProto, options: ImportOptions) -> Edges:
    edges = Edges()
    _replace_image_scalers(_Editor(model))
    _cut_labelling_tail(_Editor(model), edges)
    _widen_scores(_Editor(model), edges, options)
    for value in [each for each in model.graph.input if options.input in (None, each.name)]:
        _reshape_input(_Editor(model), value, edges, options)
        if value.type.tensor_type.elem_type == TensorProto.INT8:
            _widen_input(_Editor(model), value, edges)
        elif value.type.tensor_type.elem_type == TensorProto.UINT8 and SPAN not in edges.hints:
            _find_span(_Editor(model), value, edges)
    return edges


def _replace_image_scalers(editor: _Editor) -> None:
    """Replaces each ImageScaler by a Mul and an Add. Core ML's converter wrote it, and ONNX has since dropped it."""
    for place, node in reversed([*enumerate(editor.graph.node)]):
        if node.op_type == "ImageScaler":
            (pixels,), (result,), scale = node.input, node.output, _attribute(node, "scale")
            bias = np.array(_attribute(node, "bias") or [0], np.float32).reshape(-1, 1, 1)
            factor = editor.add_constant(f"{result}::scale", np.array(1 if scale is None else scale, np.float32))
            shift = editor.add_constant(f"{result}::bias", bias)
            node.CopyFrom(helper.make_node("Add", [f"{result}::scaled", shift], [result]))
            editor.graph.node.insert(place, helper.make_node("Mul", [pixels, factor], [f"{result}::scaled"]))


def _cut_labelling_tail(editor: _Editor, edges: Edges) -> None:
    """Makes a graph that ends in labels give its scores instead, and keeps the labels as a hint.

    Such a graph ends in nodes that pair scores with labels, or that pick the best label.
    """
    graph = editor.graph
    for node in [each for each in graph.node if each.domain == _ML]:
        names = _attribute(node, "classlabels_strings", "classlabels_int64s", "classlabels_ints", "classes_strings")
        numbers = _attribute(node, "keys_int64s", "cats_int64s")
        if (
            numbers
            and sorted(numbers) == [*range(len(numbers))]
            and (texts := _attribute(node, "values_strings", "cats_strings"))
        ):
            names = [text for _, text in sorted(zip(numbers, texts, strict=False))]
        if node.op_type == "ArrayFeatureExtractor" and _best_of(editor, node.input[1]):
            names = None if (listed := editor.constant(node.input[0])) is None else listed.ravel().tolist()
        if names:
            edges.hints["labels"] = [
                each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in names
            ]
    for value in graph.output:
        if (last := editor.source(value.name, frozenset({"Identity"}))) and last.op_type == "ZipMap":
            _take_over(editor, value, last.input[0], edges)
    if not any(map(signature.holds_floats, graph.output)):
        for value in graph.output:
            if scores := _best_of(editor, value.name):
                _take_over(editor, value, scores, edges)
                break


def _best_of(editor: _Editor, name: str) -> str | None:
    """Returns the scores from which the tensor `name` picks the best class, or None if it does no such thing."""
    node = editor.source(name, _MOVES | {"Cast", "LabelEncoder", "CategoryMapper"})
    if node and node.op_type in ("ArrayFeatureExtractor", "Gather"):
        return _best_of(editor, node.input[1])
    return node.input[0] if node and node.op_type == "ArgMax" else None


def _take_over(editor: _Editor, output: onnx.ValueInfoProto, scores: str, edges: Edges) -> None:
    """Makes `output` give the tensor `scores` as floats, under its old name."""
    editor.rename(output.name)
    editor.graph.node.append(helper.make_node("Cast", [scores], [output.name], to=TensorProto.FLOAT))
    output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, None))
    edges.repairs.append(
        f"the output {output.name} gives the scores {scores}, and not {editor.makers[output.name].op_type}'s labels"
    )


def _widen_scores(editor: _Editor, edges: Edges, options: ImportOptions) -> None:
    """Turns 8-bit outputs into floats. Beside a float output they are left alone, unless `output` names them."""
    graph = editor.graph
    has_floats = any(map(signature.holds_floats, graph.output))
    for value in graph.output:
        is_bytes = value.type.tensor_type.elem_type in (TensorProto.UINT8, TensorProto.INT8)
        if not is_bytes or (has_floats and value.name != options.output):
            continue
        node = editor.source(value.name)
        at = _RESULT_SCALES.get(node.op_type) if node else None
        steps = list(node.input[at : at + 2]) if node and at else []
        inner = editor.rename(value.name)
        if steps:
            graph.node.append(helper.make_node("DequantizeLinear", [inner, *steps], [value.name]))
        else:
            graph.node.append(helper.make_node("Cast", [inner], [value.name], to=TensorProto.FLOAT))
            edges.hints["activation"] = "none"
        value.type.tensor_type.elem_type = TensorProto.FLOAT
        edges.repairs.append(
            f"the 8-bit output {value.name} is {'dequantised' if steps else 'given as it is, with no scale'}"
        )


def _input_steps(editor: _Editor, image: onnx.ValueInfoProto) -> list[str]:
    """Returns the names of the scale and the zero point of a quantised input, or none if it has neither."""
    node = editor.reader(image.name, _MOVES | {"Pad"})
    is_quantised = node and node.op_type in ("DequantizeLinear", "QLinearConv")
    return [each for each in node.input[1:3] if each] if node and is_quantised else []


def _find_span(editor: _Editor, image: onnx.ValueInfoProto, edges: Edges) -> None:
    """Records the span of real numbers that a uint8 input stands for, so that the recipe can quantise pixels.

    A scale for each channel is the graph's own normalisation, and gives no span.
    """
    scale, zero = [*map(editor.constant, _input_steps(editor, image)), None, None][:2]
    if scale is not None and scale.size == 1 and scale.item() > 0:
        edges.hints[SPAN] = span_of(scale.item(), 0 if zero is None else zero.item())


def _widen_input(editor: _Editor, image: onnx.ValueInfoProto, edges: Edges) -> None:
    """Makes an int8 input take floats, which the graph then quantises. The int8 values stand for real numbers."""
    steps = _input_steps(editor, image)
    given = [*map(editor.constant, steps), None, None]
    scale = np.float32(1 if given[0] is None else given[0].ravel()[0])
    zero = np.int8(0 if given[1] is None else given[1].ravel()[0])
    inner = editor.rename(image.name)
    if steps:
        names = [
            editor.add_constant(f"{inner}::{key}", np.array(value)) for key, value in (("scale", scale), ("zero", zero))
        ]
        editor.graph.node.insert(0, helper.make_node("QuantizeLinear", [image.name, *names], [inner]))
    else:
        editor.graph.node.insert(0, helper.make_node("Cast", [image.name], [inner], to=TensorProto.INT8))
    image.type.tensor_type.elem_type = TensorProto.FLOAT
    if found := usual_range(float(scale) * (-128 - int(zero)), float(scale) * (127 - int(zero))):
        edges.hints["range"] = found
    edges.repairs.append(f"the int8 input {image.name} takes floats, which the graph quantises")


def _reshape_input(editor: _Editor, image: onnx.ValueInfoProto, edges: Edges, options: ImportOptions) -> None:
    dims, kind = signature.dims_of(image), image.type.tensor_type.elem_type
    if not dims or kind not in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8, TensorProto.INT8):
        return
    shape: Sequence[int | None]
    if len(dims) == 3 and (sides := _grey_sides(editor, image, options)):
        shape, own = (1, *sides), [*sides]
    elif (
        len(dims) == 2
        and dims[1]
        and len(editor.graph.input) == 1
        and (found := _unflat(editor, image, dims[1], options))
    ):
        shape, own = found, [dims[1]]
    else:
        return
    inner = editor.rename(image.name)
    target = editor.add_constant(f"{inner}::shape", np.array([-1, *own], np.int64))
    editor.graph.node.insert(0, helper.make_node("Reshape", [image.name, target], [inner]))
    if options.layout == "nhwc" and shape[0] == 1:
        shape = (*shape[1:], 1)
    image.CopyFrom(helper.make_tensor_value_info(image.name, kind, [dims[0] or "images", *shape]))
    edges.own_shape = own
    edges.repairs.append(f"the input {image.name} takes images of {list(shape)}, which the graph makes {own}")


def _grey_sides(editor: _Editor, image: onnx.ValueInfoProto, options: ImportOptions) -> tuple[int, int] | None:
    """Returns the height and width if an input of three axes is a batch of grey images, or else None.

    The other meaning of three axes is one image with channels.
    """
    first, height, width = signature.dims_of(image) or (None, None, None)
    if first in (1, 3) or width in (1, 3):
        return None
    if height and width:
        return height, width
    batch = image.type.tensor_type.shape.dim[0].dim_param
    axes = [axis.dim_param for value in editor.graph.output for axis in value.type.tensor_type.shape.dim[:1]]
    if batch and batch in axes and not options.size:
        raise UnsupportedModel(f"its input {signature.describe(image)} takes grey images of any size; set `size`")
    return options.size if batch and batch in axes else None


def _unflat(editor: _Editor, image: onnx.ValueInfoProto, size: int, options: ImportOptions) -> tuple[int, ...] | None:
    """Returns the shape of the image that a flat input of `size` values holds, or None if no image fits."""
    node = editor.reader(image.name, frozenset({"Cast", "Identity", "Mul", "Div", "Sub", "Add"}))
    if node and node.op_type == "Reshape" and (target := editor.constant(node.input[1])) is not None:
        own = tuple(target.tolist()[1:])
        if len(own) == 3 and min(own) > 0 and math.prod(own) == size and signature.layouts_for(own):
            return own
    for channels in (1, 3):
        side = math.isqrt(size // channels)
        height, width = options.size or (side, side)
        if height * width * channels != size or not (options.size or side >= _LEAST_FLAT_SIDE):
            continue
        if channels == 3 and not options.layout:
            raise UnsupportedModel(
                f"its input {signature.describe(image)} could be a flattened colour image, in either order; set "
                'layout = "nchw" if it holds one colour after another, or "nhwc" if it holds one pixel after another'
            )
        return (height, width, 3) if channels == 3 and options.layout == "nhwc" else (channels, height, width)
    return None
