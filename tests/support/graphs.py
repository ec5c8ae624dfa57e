"""Small ONNX models with known answers."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tripod_backends import ImageInput, Model

PLAIN_SETTINGS = 'range = [0, 255]\nresize = "squash"\nactivation = "none"\n'
SIDE = 16


def graph(nodes, inputs, outputs, constants=None, opset=17):
    """`inputs` and `outputs` map names to shapes, or to (shape, element type)."""

    def described(values):
        pairs = {name: each if isinstance(each, tuple) else (each, TensorProto.FLOAT) for name, each in values.items()}
        return [helper.make_tensor_value_info(name, kind, shape) for name, (shape, kind) in pairs.items()]

    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    body = helper.make_graph(nodes, "test", described(inputs), described(outputs), tensors)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), output.split(), name=f"{op}_{output.split()[0]}", **attributes)


def quadrants(*, batch="n", layout="nchw", dtype=TensorProto.FLOAT, channels=3, shape=None, opset=17, gain=1.0):
    """Outputs each channel's four quadrant means, so its answer shows the pixels that reached it."""
    outputs = 4 * channels
    nodes, last = [], "gpu_0/data_0"
    if dtype != TensorProto.FLOAT:
        nodes, last = [node("Cast", last, "float", to=TensorProto.FLOAT)], "float"
    if layout == "nhwc":
        nodes, last = [*nodes, node("Transpose", last, "planes", perm=[0, 3, 1, 2])], "planes"
    nodes += [
        node("AveragePool", last, "means", kernel_shape=[SIDE // 2] * 2, strides=[SIDE // 2] * 2),
        node("Conv", "means gains", "scaled"),
        node("Reshape", "scaled shape", "scores"),
    ]
    shape = shape or [-1 if batch == "n" else batch, outputs]
    sizes = [channels, SIDE, SIDE] if layout == "nchw" else [SIDE, SIDE, channels]
    constants = {"shape": np.array(shape), "gains": gain * np.eye(channels, dtype=np.float32)[:, :, None, None]}
    declared = [batch if size == -1 else size for size in shape]
    return graph(nodes, {"gpu_0/data_0": ([batch, *sizes], dtype)}, {"scores": declared}, constants, opset)


def heavy(gain, kibibytes):
    """`quadrants`, followed by two large matrices whose product is the identity."""
    proto, inner = quadrants(gain=gain), kibibytes * 1024 // (2 * 4 * 12)
    wide = np.eye(12, inner, dtype=np.float32)
    proto.graph.node[-1].output[0] = "flat"
    proto.graph.node.extend([node("MatMul", "flat wide", "spread"), node("Relu", "spread", "kept")])
    proto.graph.node.append(node("MatMul", "kept narrow", "scores"))
    proto.graph.initializer.extend([numpy_helper.from_array(wide, "wide"), numpy_helper.from_array(wide.T, "narrow")])
    return proto


def save(folder, name="probe", proto=None, settings=PLAIN_SETTINGS):
    path = folder / f"{name}.onnx"
    onnx.save(proto or quadrants(), path)
    if settings:
        path.with_suffix(".toml").write_text(settings, encoding="utf-8")
    return path


def network_weights(width=16, classes=10, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (width, 3, 3, 3), "w2": (width, width, 3, 3), "w3": (classes, width)}
    return {
        name: rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        for name, shape in shapes.items()
    }


def network(side=32, **sizes):
    """Two convolutions with a residual, and a linear head."""
    weights = network_weights(**sizes)
    nodes = [
        node("Conv", "x w1", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b w2", "c", pads=[1] * 4),
        node("Add", "b c", "d"),
        node("Relu", "d", "e"),
        node("GlobalAveragePool", "e", "f"),
        node("Flatten", "f", "g"),
        node("Gemm", "g w3", "y", transB=1),
    ]
    return graph(nodes, {"x": ["n", 3, side, side]}, {"y": ["n", len(weights["w3"])]}, weights)


def network_scores(tensor, **sizes):
    """The same network in numpy, which shares no code with any engine."""
    weights = network_weights(**sizes)

    def convolved(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        return np.einsum("nchwij,ocij->nohw", windows, w, optimize=True)

    first = np.maximum(convolved(tensor.astype(np.float64), weights["w1"]), 0)
    return np.maximum(first + convolved(first, weights["w2"]), 0).mean(axis=(2, 3)) @ weights["w3"].T


def network_model(folder, **changes):
    image = ImageInput(name="x", height=32, width=32, scale=(0.01, 0.02, 0.015), bias=(-1, -2, -1.5), bgr=True)
    path = save(folder, "network", network(), None)
    values = {"weight_bytes": path.stat().st_size, "activation_bytes_per_image": 200_000, "onnx_path": path}
    return Model(name="network", input=image, outputs=10, **values | changes)


def reference(proto, items):
    """ONNX Runtime's output for each of a stack of inputs, flattened."""
    import onnxruntime

    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return np.stack([session.run(None, {session.get_inputs()[0].name: item})[0].ravel() for item in items])
