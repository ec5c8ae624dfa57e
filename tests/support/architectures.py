"""Real architectures with seeded weights, and graphs shaped as other frameworks export them."""

import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.graphs import graph, node

ZOO = [
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
]


def zoo(name):
    """The onnx package's graph without its last softmax. Its weights, all one constant, become random."""
    proto = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light" / f"light_{name}.onnx")
    body, rng = proto.graph, np.random.default_rng(0)
    shapes = {each.name: numpy_helper.to_array(each) for each in body.initializer}
    uses = {name: (each.op_type, index) for each in body.node for index, name in enumerate(each.input)}
    for each in body.node:
        if each.op_type == "Unsqueeze":
            uses[each.input[0]] = uses[each.output[0]]
    for each in [each for each in body.node if each.op_type == "ConstantOfShape"]:
        shape, use = tuple(shapes[each.input[0]]), uses.get(each.output[0], ("", 0))
        if use in (("BatchNormalization", 1), ("BatchNormalization", 4), ("Mul", 1)):
            value = rng.uniform(0.6, 1.0, shape)
        elif len(shape) == 1 or use == ("Add", 1):
            value = rng.normal(0, 0.01, shape)
        else:
            fan_in = (
                np.prod(shape) // max(size for size in shape[:3] if size > 1) if shape[0] == 1 else np.prod(shape[1:])
            )
            value = rng.standard_normal(shape, np.float32) * np.float32((2 / fan_in) ** 0.5)
        body.initializer.append(numpy_helper.from_array(value.astype(np.float32), each.output[0]))
        body.input.append(onnx.helper.make_tensor_value_info(each.output[0], onnx.TensorProto.FLOAT, map(int, shape)))
        body.node.remove(each)
    # A few layers keep their trained variances, in the thousands, which would silence random weights.
    for each in body.initializer:
        if uses.get(each.name) == ("BatchNormalization", 4) and numpy_helper.to_array(each).max() > 1:
            each.CopyFrom(numpy_helper.from_array(np.ones(each.dims, np.float32), each.name))
    if body.node[-1].op_type == "Softmax":
        body.node[-1].op_type = "Identity"
    return proto


def seeded(module, side=224):
    """Untrained networks give nearly the same output for every image until their statistics fit some."""
    import torch

    from tripod_backends import ImageInput

    image = ImageInput(name="x", height=side, width=side, scale=(1 / 64,), bias=(-2,))
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if weight.ndim == 1 and name.endswith(("gamma", "weight")) and weight.abs().max() < 1e-3:
                weight.fill_(0.3)  # Residual branches start switched off.
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        module.train()(torch.from_numpy(image.tensor(image.sample(8, seed=9))))
    return module.eval()


def timm_network(name, **options):
    import timm
    import torch

    torch.manual_seed(0)
    return seeded(timm.create_model(name, **options))


def scripted(module, path, side=224):
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(module, torch.zeros(2, 3, side, side)).save(str(path))
    return path


def _weights(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(s, np.float32) / np.float32(np.prod(s[1:]) ** 0.5) for name, s in shapes.items()}


def keras_like():
    """As tf2onnx writes a MobileNet: NHWC, its own rescaling, transposes, and padding on two sides only."""
    nodes = [
        node("Mul", "input_1 scale", "a"),
        node("Add", "a offset", "b"),
        node("Transpose", "b", "c", perm=[0, 3, 1, 2]),
        node("Conv", "c w1", "d", strides=[2, 2], pads=[0, 0, 1, 1]),
        node("Clip", "d zero six", "e"),
        node("Pad", "e pads", "f"),
        node("Conv", "f w2", "g", strides=[2, 2], group=16),
        node("Conv", "g w3", "h", auto_pad="SAME_UPPER", strides=[2, 2]),
        node("Transpose", "h", "i", perm=[0, 2, 3, 1]),
        node("Reshape", "i flat", "j"),
        node("MatMul", "j w4", "k"),
        node("Add", "k bias", "dense"),
    ]
    constants = _weights(w1=(16, 3, 3, 3), w2=(16, 1, 3, 3), w3=(24, 16, 3, 3), w4=(384, 7), bias=(7,))
    constants |= {name: np.float32(v) for name, v in {"scale": 1 / 127.5, "offset": -1, "zero": 0, "six": 6}.items()}
    constants |= {"pads": np.array([0, 0, 0, 0, 0, 0, 1, 1]), "flat": np.array([-1, 384])}
    return graph(nodes, {"input_1": ["unk__1", 32, 32, 3]}, {"dense": ["unk__2", 7]}, constants, 13)


def ultralytics_like(softmax=False):
    """A YOLO classifier's C2f block: SiLU written out, Split and Concat, a batch of one, and its metadata."""
    nodes = [
        node("Conv", "images w1", "a", strides=[2, 2], pads=[1] * 4),
        node("Sigmoid", "a", "b"),
        node("Mul", "a b", "c"),
        node("Split", "c halves", "d e", axis=1),
        node("Conv", "e w2", "f", pads=[1] * 4),
        node("Add", "e f", "g"),
        node("Concat", "d e g", "h", axis=1),
        node("Conv", "h w3", "i"),
        node("GlobalAveragePool", "i", "j"),
        node("Flatten", "j", "k"),
        node("Gemm", "k w4", "l", transB=1),
        node("Softmax" if softmax else "Identity", "l", "output0"),
    ]
    constants = _weights(w1=(32, 3, 3, 3), w2=(16, 16, 3, 3), w3=(40, 48, 1, 1), w4=(3, 40)) | {
        "halves": np.array([16, 16])
    }
    proto = graph(nodes, {"images": [1, 3, 32, 32]}, {"output0": [1, 3]}, constants)
    described = {
        "author": "Ultralytics",
        "task": "classify",
        "imgsz": "[32, 32]",
        "names": "{0: 'ant', 1: 'bee', 2: 'cat'}",
    }
    onnx.helper.set_model_props(proto, described)
    return proto
