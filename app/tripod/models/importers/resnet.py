"""Builds the ONNX graph of a transformers ResNet, so that the default model needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tripod.errors import UserError


def can_import(folder: Path, config: Mapping[str, Any]) -> bool:
    return (
        config.get("architectures") == ["ResNetForImageClassification"]
        and config.get("hidden_act", "relu") == "relu"
        and config.get("dtype", config.get("torch_dtype")) != "bfloat16"  # numpy has no such type.
        and (folder / "model.safetensors").is_file()
    )


def import_resnet(folder: Path, config: Mapping[str, Any], notes: list[str] | None = None) -> onnx.ModelProto:
    """Builds the graph, and adds to `notes` the tensors that config.json leaves no place for."""
    path = folder / "model.safetensors"
    try:
        model = _Network(weights := load_file(path)).build(config)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete ({error}); download it again") from error
    except KeyError as error:
        raise UserError(f"{path} and its config.json do not fit together: {error} is missing") from error
    used = {tensor.name for tensor in model.graph.initializer}
    spare = sorted(key for key in weights if key not in used and not key.endswith("num_batches_tracked"))
    if spare and notes is not None:
        notes.append(
            f"the ResNet that config.json describes has no place for {len(spare)} of the checkpoint's tensors "
            f"({', '.join(spare[:4])}), so they were not used. If the answers depend on them, correct config.json, "
            "or export the model to ONNX where its code is"
        )
    return model


class _Network:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self._weights = weights
        self._nodes: list[onnx.NodeProto] = []
        self._used: list[str] = []

    def build(self, config: Mapping[str, Any]) -> onnx.ModelProto:
        x = self._conv("resnet.embedder.embedder", "pixel_values", stride=2)
        x = self._node("MaxPool", "resnet.embedder.pooler", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, depth in enumerate(config["depths"]):
            halves = stage > 0 or config.get("downsample_in_first_stage", False)
            for layer in range(depth):
                name = f"resnet.encoder.stages.{stage}.layers.{layer}"
                x = self._block(name, x, 2 if halves and layer == 0 else 1, config)
        x = self._node("Flatten", "flatten", [self._node("GlobalAveragePool", "resnet.pooler", [x])])
        self._node("Gemm", "logits", [x], "classifier.1.weight", "classifier.1.bias", transB=1)
        image_shape: list[str | int] = ["images", config.get("num_channels", 3), "height", "width"]
        score_shape: list[str | int] = ["images", len(self._weights["classifier.1.bias"])]
        graph = helper.make_graph(
            self._nodes,
            "resnet",
            [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, image_shape)],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, score_shape)],
            [numpy_helper.from_array(self._weights[name].astype(np.float32), name) for name in self._used],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def _block(self, name: str, x: str, stride: int, config: Mapping[str, Any]) -> str:
        if config.get("layer_type", "bottleneck") == "basic":
            strides = [stride, 1]
        else:
            strides = [stride, 1, 1] if config.get("downsample_in_bottleneck") else [1, stride, 1]
        shortcut = x
        if f"{name}.shortcut.convolution.weight" in self._weights:
            shortcut = self._conv(f"{name}.shortcut", x, stride, relu=False)
        for index, own_stride in enumerate(strides):
            x = self._conv(f"{name}.layer.{index}", x, own_stride, relu=index < len(strides) - 1)
        return self._node("Relu", name, [self._node("Add", f"{name}.add", [x, shortcut])])

    def _conv(self, name: str, x: str, stride: int, relu: bool = True) -> str:
        weight = f"{name}.convolution.weight"
        size = self._weights[weight].shape[2]
        x = self._node("Conv", name, [x], weight, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        statistics = (f"{name}.normalization.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        x = self._node("BatchNormalization", f"{name}.normalization", [x], *statistics)
        return self._node("Relu", f"{name}.activation", [x]) if relu else x

    def _node(self, op: str, name: str, inputs: list[str], *weights: str, **attributes: Any) -> str:
        self._used += weights
        self._nodes.append(helper.make_node(op, [*inputs, *weights], [name], name=name, **attributes))
        return name
