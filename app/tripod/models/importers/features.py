"""Finds the features that a classifier's head reads, and appends them to the graph's output as its embedding."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx

from tripod.models.importers.extension import Extension
from tripod.text import nearest
from tripod_backends import UnsupportedModel
from tripod_backends.toolkit.onnx_files import Graph, Node, repair

MOST_FEATURES = 1 << 15

_INTEGER_LAYERS = frozenset({"QLinearConv", "QLinearMatMul", "com.microsoft.QGemm"})
_LAYERS = frozenset({"Conv", "Gemm", "MatMul", "MatMulInteger", "ConvInteger", *_INTEGER_LAYERS})
# What may stand between a head and the scores. SqueezeNet's head is a convolution, rectified and pooled.
_TAIL = frozenset({
    "Add", "AveragePool", "BatchNormalization", "Cast", "DequantizeLinear", "Div", "Exp", "Flatten",
    "GlobalAveragePool", "LogSoftmax", "Mul", "Neg", "QuantizeLinear", "Reciprocal", "ReduceMean", "Relu", "Reshape",
    "Sigmoid", "Softmax", "Squeeze", "Sub", "Transpose", "Unsqueeze", "com.microsoft.QLinearAdd",
    "com.microsoft.QLinearSoftmax",
})  # fmt: skip


@dataclass(frozen=True, slots=True, kw_only=True)
class Features:
    """The tensor that gives a model's embedding.

    `shape` is for one image, and the `pooled` axes are averaged. `quantisation` names the scale and the zero point of a
    tensor of integers.
    """

    tensor: str
    shape: tuple[int, ...]
    pooled: tuple[int, ...]
    quantisation: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(size for axis, size in enumerate(self.shape, 1) if axis not in self.pooled)


def head_of(graph: Graph, scores: str) -> Node | None:
    """Returns the classifier's head, or None if the graph has none.

    The head is the last layer with weights, provided that only a classifier's usual tail follows it.
    """
    makers = {name: node for node in graph.nodes for name in node.outputs}
    name, is_rectified = scores, False
    while (node := makers.get(name)) and node.op not in _LAYERS:
        computed = [each for each in node.inputs if each and each not in graph.constants]
        # A residual connection, or a gate such as SiLU's.
        is_block = len(computed) > 1 and (is_rectified or len(graph.shapes.get(name, ())) > 2)
        if node.op not in _TAIL or is_block:
            return None
        name, is_rectified = computed[0], is_rectified or node.op == "Relu"
    return node if node and all(each in graph.constants for each in node.inputs[1:] if each) else None


def before(head: Node, graph: Graph) -> Features | None:
    """Returns the features that the head reads, or None if no layer with weights comes before the head."""
    makers = {name: node for node in graph.nodes for name in node.outputs}
    name = head.inputs[0]
    if head.op.endswith("Integer"):
        name = makers[name].inputs[0] if name in makers else name
    earlier = Graph(input=graph.input, output=name, opset=graph.opset, nodes=graph.nodes)
    earlier.prune()
    if not any(node.op in _LAYERS for node in earlier.nodes) or head.attributes.get("transA"):
        return None
    if (shape := _for_one_image(graph, name)) is None:
        return None
    pooled = range(2, len(shape) + 1) if "Conv" in head.op else range(1, len(shape))
    quantisation = tuple(head.inputs[1:3]) if head.op in _INTEGER_LAYERS else ()
    found = Features(tensor=name, shape=shape, pooled=tuple(pooled), quantisation=quantisation)
    return found if found.count <= MOST_FEATURES else None


def tokens_behind(graph: Graph) -> Features | None:
    """Returns all the tokens of a backbone whose output is its class token, or None for any other graph.

    The class token tells one breed from another, and the other tokens tell birds from dogs.
    """
    makers = {name: node for node in graph.nodes for name in node.outputs}
    node = makers.get(graph.output)
    if not node or node.op != "Gather" or node.attributes.get("axis") != 1 or graph.scalar(node.inputs[1]) != 0:
        return None
    shape = _for_one_image(graph, node.inputs[0])
    return Features(tensor=node.inputs[0], shape=shape, pooled=(1,)) if shape and len(shape) == 2 else None


def named(name: str, graph: Graph) -> Features:
    """Returns the features in the tensor that the `embedding` setting names.

    A feature map is averaged over its height and width, and tokens are averaged over their number.
    """
    known = [each for node in graph.nodes for each in node.outputs]
    if name not in known:
        raise UnsupportedModel(
            f"the scores are made from no tensor called {name!r}; the nearest is {nearest(name, known)!r}. "
            "Correct `embedding`"
        )
    shape = _for_one_image(graph, name)
    if shape is None or len(shape) > 3 or graph.dtypes[name].kind != "f":
        raise UnsupportedModel(f"its tensor {name} is no vector, tokens or map of floats; correct `embedding`")
    channels_last = len(shape) == 3 and shape[0] == shape[1] != shape[2]
    pooled = (1, 2) if channels_last else {1: (), 2: (1,), 3: (2, 3)}[len(shape)]
    if (found := Features(tensor=name, shape=shape, pooled=pooled)).count > MOST_FEATURES:
        raise UnsupportedModel(f"its tensor {name} has over {MOST_FEATURES} features; correct `embedding`")
    return found


def _for_one_image(graph: Graph, name: str) -> tuple[int, ...] | None:
    shape = graph.shapes.get(name, ())
    return shape[1:] if len(shape) > 1 and shape[0] == graph.shapes[graph.input][0] else None


@contextmanager
def appended(model: onnx.ModelProto, found: Features, outputs: int) -> Iterator[None]:
    """Appends the features to the model's output, and undoes that if the `with` block fails.

    `outputs` is how many values the model gives for one image before the change.
    """
    graph = model.graph
    nodes, weights, output = len(graph.node), len(graph.initializer), copy.deepcopy(graph.output[0])
    _append(model, found, outputs)
    try:
        yield
    except BaseException:
        del graph.node[nodes:], graph.initializer[weights:]
        graph.output[0].CopyFrom(output)
        raise


def _append(model: onnx.ModelProto, found: Features, outputs: int) -> None:
    """Ends the graph with a Concat of its old output and the features."""
    new = Extension(model)
    name = new.node("DequantizeLinear", found.tensor, *found.quantisation) if found.quantisation else found.tensor
    if axes := [axis for axis in found.pooled if found.shape[axis - 1] > 1]:
        name = new.mean(name, axes)
    new.end(new.node("Concat", new.rows(model.graph.output[0].name, outputs), new.rows(name, found.count), axis=1))


def without(path: Path) -> Path:
    """Returns the path of a copy of the graph without the features that `appended` added. The copy is made once."""
    if not (bare := path.with_stem("scores")).exists():
        model = onnx.load(path, load_external_data=False)
        makers, name = {node.output[0]: node for node in model.graph.node}, model.graph.output[0].name
        for _ in ("Concat", "Cast", "Reshape"):
            name = makers[name].input[0]
        model.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info(name))
        repair.keep_only(model, model.graph.input[0].name, name)
        onnx.save(model, partial := bare.with_name(f"{os.getpid()}.partial"))
        partial.replace(bare)
    return bare
