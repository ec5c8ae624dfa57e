"""Makes an int8 ONNX model with ONNX Runtime's tools. Runs in a child process."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from tripod.errors import UserError
from tripod.quantising.rounding import refine
from tripod_backends import Model
from tripod_backends.toolkit import brief, host
from tripod_backends.toolkit.onnx_files import padded

_PER_CHANNEL_OPSET = 13
# With fewer images, even their widest extremes are too narrow.
_ENOUGH_TO_AVERAGE = 32
# The last activation stays in float: 256 levels would turn small scores into ties.
_OPERATORS = ["Add", "AveragePool", "Clip", "Concat", "Conv", "Gemm", "GlobalAveragePool", "MatMul", "MaxPool", "Relu"]


class _Reader:
    """Feeds images one at a time to ONNX Runtime's calibration."""

    def __init__(self, model: Model, images: Sequence[bytes]) -> None:
        self._model = model
        self._images = iter(images)

    def get_next(self) -> dict[str, Any] | None:
        if (data := next(self._images, None)) is None:
            return None
        image = self._model.input
        batch = padded(np.frombuffer(data, np.uint8).reshape(image.pixel_shape(1)), self._model.fixed_batch or 1)
        return {image.name: image.tensor(batch)}


class Quantiser:
    """The entry point of the child process that quantises a model."""

    def run(self, model: Model, images: Sequence[bytes], output: Path, portable: bool) -> bool:
        """Write the int8 model, calibrated on `images`. Returns whether its weights were held to 7 bits.

        Without VNNI, x86 sums pairs of 8-bit products in 16 bits, which saturates unless the weights leave a bit free.
        """
        logging.disable(logging.WARNING)
        seven_bits = portable or host.int8_saturates()
        try:
            with tempfile.TemporaryDirectory(dir=output.parent) as folder:
                self._quantise(model, images, Path(folder), seven_bits).replace(output)
        except OSError as error:
            raise UserError(f"cannot write {output}: {error.strerror}; choose another file with -o") from error
        except Exception as error:
            raise UserError(
                f"ONNX Runtime could not quantise {model.name} ({brief(error)}); serve it as it is"
            ) from error
        return seven_bits

    def _quantise(self, model: Model, images: Sequence[bytes], folder: Path, seven_bits: bool) -> Path:
        proto = onnx.load(str(model.onnx_path))
        if max(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")) < _PER_CHANNEL_OPSET:
            proto = onnx.version_converter.convert_version(proto, _PER_CHANNEL_OPSET)
        onnx.save(proto, folder / "float.onnx")
        # Folds batch norm into the convolutions, without which they cannot stay in int8 from one to the next.
        quantization.quant_pre_process(folder / "float.onnx", folder / "folded.onnx", skip_symbolic_shape=True)
        proto = onnx.load(folder / "folded.onnx")
        for number, node in enumerate(proto.graph.node):  # Nodes are chosen by name, which ONNX leaves optional.
            node.name = node.name or f"unnamed_{number}"
        onnx.save(proto, folder / "folded.onnx")
        quantization.quantize_static(
            folder / "folded.onnx",
            folder / "int8.onnx",
            _Reader(model, images),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            reduce_range=seven_bits,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            **_scope(proto.graph, len(images)),
        )
        quantised = onnx.load(folder / "int8.onnx")
        refine(proto, quantised, iter(_Reader(model, images).get_next, None))
        onnx.save(quantised, folder / "int8.onnx")
        return folder / "int8.onnx"


def _scope(graph: onnx.GraphProto, images: int) -> dict[str, Any]:
    """Return the arguments that tell ONNX Runtime which nodes to quantise.

    The layer that gives the scores stays float.
    """
    weights = {each.name for each in graph.initializer}
    last = [node.name for node in graph.node if node.op_type in ("Gemm", "MatMul")][-1:]
    linear = [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    linear = [name for name in linear if name not in last]
    if len(linear) > sum(node.op_type == "Conv" for node in graph.node):
        # A transformer's residual stream and attention scores have outliers too large for 256 levels.
        return {
            "op_types_to_quantize": ["MatMul"],
            "nodes_to_quantize": linear,
            "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        }
    # Clipping the largest of the pooled features would lower the top score, and in float they cost no time.
    pooling = [node.name for node in graph.node if node.op_type == "GlobalAveragePool"][-1:]
    return {
        "op_types_to_quantize": _OPERATORS,
        "nodes_to_exclude": [*pooling, *last],
        # The mean of the images' own extremes, so that one outlier does not coarsen every value.
        "extra_options": {"CalibMovingAverage": images >= _ENOUGH_TO_AVERAGE},
    }
