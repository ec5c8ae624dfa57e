"""Keeps a graph's other outputs. An adapter gives one vector for each image, so they are appended to the scores."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from tripod.models.metadata import OtherOutput
from tripod_backends import UnsupportedModel
from tripod_backends.toolkit.onnx_files import score_output

JOINED = "tripod::outputs"
ALL = ("*",)
# For each image. Outputs that nobody named are kept only if they are about the size of a feature vector.
_MOST_VALUES = 1 << 20
_MOST_UNNAMED_VALUES = 1 << 15


def scores_among(model: onnx.ModelProto, wanted: str | None, kept: Sequence[str], labels: int | None) -> str:
    """Returns the name of the output that holds the scores.

    If the graph leaves that open, the first of the outputs that `kept` lists is taken.
    """
    try:
        return score_output(model, wanted, labels)
    except UnsupportedModel:
        if wanted or not kept or kept == ALL:
            raise
        return score_output(model, kept[0])


def wanted_names(model: onnx.ModelProto, scores: str, kept: Sequence[str]) -> list[str]:
    tensors = [value.name for value in model.graph.output if value.type.HasField("tensor_type")]
    if missing := [name for name in kept if name not in (*tensors, *ALL)]:
        raise UnsupportedModel(
            f"it has no output called {missing[0]!r}; its outputs are: {', '.join(tensors)}. "
            "Correct config.pbtxt or `keep_outputs`"
        )
    return [name for name in dict.fromkeys(tensors if kept == ALL else kept) if name != scores]


def described(values: Mapping[str, np.ndarray], images: int, *, named: bool) -> list[OtherOutput]:
    """Returns the name, shape and type of each output that can be served.

    `values` are the outputs for a batch of `images` images.
    """
    found, room = [], _MOST_VALUES if named else _MOST_UNNAMED_VALUES
    for name, value in values.items():
        shape = list(value.shape[1:])
        if value.shape[:1] == (images,) and value.dtype.kind in ("fiub" if named else "f") and math.prod(shape) <= room:
            found.append((name, shape, value.dtype.name))
            room -= math.prod(shape)
        elif named:
            raise UnsupportedModel(
                f"its output {name} is {value.dtype} {list(value.shape)}, and other outputs must be numbers for each "
                f"image, {_MOST_VALUES} at most; take it out of config.pbtxt or `keep_outputs`"
            )
    return found


def cast(name: str) -> str:
    """Returns the name that `join` gives an output once it is float32."""
    return f"{name}::float"


def join(model: onnx.ModelProto, names: Sequence[str]) -> None:
    graph = model.graph
    for name in names:
        graph.node.append(helper.make_node("Cast", [name], [cast(name)], to=TensorProto.FLOAT))
        graph.node.append(helper.make_node("Flatten", [cast(name)], [f"{name}::flat"], axis=1))
    graph.node.append(helper.make_node("Concat", [f"{name}::flat" for name in names], [JOINED], axis=1))
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(JOINED, TensorProto.FLOAT, None))
