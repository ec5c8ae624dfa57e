"""Puts a new head on a backbone's ONNX form. Runs in a child process."""

import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from tripod.errors import UserError
from tripod.models.importers.extension import Extension
from tripod.models.prepare import Prepared
from tripod.teaching.lessons import Linear, embedding_parts
from tripod.teaching.nearness import LEAST_EVIDENCE, Nearness
from tripod_backends.toolkit.onnx_files import repair


class Writer:
    """The entry point of the child process that writes a taught model."""

    def write(self, backbone: Prepared, head: Nearness | Linear, path: Path) -> str:
        """Save the backbone with `head` as its only output, and return the name of the tensor that the head reads."""
        model = onnx.load(str(backbone.model.onnx_path))
        own, features = model.graph.output[0].name, None
        if backbone.metadata.feature_count:
            own, features = model.graph.node[-1].input
        new, sizes = Extension(model), embedding_parts(backbone)
        names = [own, features] if backbone.embedding and backbone.embedding[0] == 0 else [features]
        parts = [_shortened(new, name or "", size, len(sizes)) for name, size in zip(names, sizes, strict=False)]
        vector = new.node("Concat", *parts, name="embedding", axis=1)
        if isinstance(head, Linear):
            scores = _layer(new, vector, head.weights, head.bias, "scores")
        else:
            nearness = new.node("Exp", _layer(new, vector, head.gamma * head.examples, -head.gamma))
            evidence = new.node("Relu", _layer(new, nearness, head.weights.T / head.cut, head.bias / head.cut))
            # The square of the evidence is the odds, so scores neither saturate nor tie.
            logarithm = new.node("Log", new.node("Add", evidence, _number(new, LEAST_EVIDENCE)))
            scores = new.node("Sigmoid", new.node("Mul", logarithm, _number(new, 2)), name="scores")
        new.end(scores)
        repair.keep_only(model, backbone.metadata.input_name, scores)
        shape: list[int | str] = [backbone.metadata.fixed_batch or "images", head.classes]
        model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(scores, onnx.TensorProto.FLOAT, shape))
        del model.metadata_props[:]  # It may name the old classes.
        try:
            onnx.save(model, path)
        except OSError as error:
            raise UserError(f"cannot write the model: {error.strerror}; choose another file with -o") from error
        except (ValueError, EncodeError) as error:
            raise UserError("the model would be over the 2 GiB of an ONNX file; choose a smaller backbone") from error
        return vector


def _number(new: Extension, value: float) -> str:
    return new.constant(np.array(value, np.float32))


def _shortened(new: Extension, name: str, size: int, parts: int) -> str:
    """Add nodes that scale one part of an embedding, so that `parts` such parts make a unit vector.

    They use the mean of the squares, which fits in fp16 where their sum may not.
    """
    rows = new.rows(name, size)
    mean = new.node("Add", new.mean(new.node("Mul", rows, rows), [1]), _number(new, 1e-12))
    return new.node("Mul", new.node("Div", rows, new.node("Sqrt", mean)), _number(new, 1 / math.sqrt(size * parts)))


def _layer(new: Extension, name: str, weights: np.ndarray, bias: float | np.ndarray, called: str = "") -> str:
    constants = np.asarray(weights, np.float32), np.full(len(weights), bias, np.float32)
    return new.node("Gemm", name, *map(new.constant, constants), name=called, transB=1)
