"""Quantised graphs, made by hand or by ONNX Runtime's quantiser."""

import numpy as np
import onnx

from tests.support.graphs import node


class Quantised:
    """Gathers a graph in the QDQ format, or without `enabled` the same graph in floats."""

    def __init__(self, constants, enabled=True):
        self.nodes, self.constants, self._enabled = [], dict(constants), enabled

    def rounded(self, source, result, scale, zero):
        if not self._enabled:
            self.nodes.append(node("Identity", source, result))
            return
        self.constants |= {f"{result}_scale": np.float32(scale), f"{result}_zero": np.uint8(zero)}
        grid = f"{result}_scale {result}_zero"
        self.nodes.append(node("QuantizeLinear", f"{source} {grid}", f"{result}_bytes"))
        self.nodes.append(node("DequantizeLinear", f"{result}_bytes {grid}", result))

    def weights(self, name):
        """Symmetric, with a scale for each output channel. Returns the name to use."""
        if self._enabled:
            values = self.constants.pop(name)
            scale = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True) / 127
            self.constants |= {f"{name}_bytes": np.int8(np.rint(values / scale)), f"{name}_scale": scale.ravel()}
            self.nodes.append(node("DequantizeLinear", f"{name}_bytes {name}_scale", name, axis=0))
        return name


def quantised_by_onnx_runtime(proto, items, folder, **options):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self._feeds = ({"x": item} for item in items)

        def get_next(self):
            return next(self._feeds, None)

    onnx.save(proto, folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader(), **options)
    return onnx.load(folder / "int8.onnx")


def exact_reference(proto, items):
    """ONNX Runtime without its rewrites, whose int8 kernels saturate on a processor that lacks VNNI."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return np.stack([session.run(None, {"x": item})[0].ravel() for item in items])
