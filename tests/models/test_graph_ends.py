"""Classifiers whose graphs begin or end in unusual ways. Each gives its right scores on a picture of one colour."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image

from tests.support import graphs
from tests.support.graphs import graph, node
from tests.support.importing import prepared
from tests.support.pictures import encoded
from tests.support.processes import serving
from tripod import UserError

COLOUR = np.array([200, 100, 50])
SHARES, GREY = COLOUR / 255, COLOUR @ [0.299, 0.587, 0.114] / 255
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
NORMALISED = (SHARES - MEAN) / STD
NAMES = ["red", "green", "blue"]
PLAIN = "range = [0, 1]\n"
CONSTANTS = {
    "mean": MEAN.reshape(1, 3, 1, 1),
    "std": STD.reshape(1, 3, 1, 1),
    "caffe": np.float32([104, 117, 124]).reshape(3, 1, 1),
    "means": MEAN,
    "variances": STD**2,
    "ones": np.ones(3, np.float32),
    "noughts": np.zeros(3, np.float32),
    "eye": np.eye(3, dtype=np.float32),
    "two_of": np.eye(3, 2, dtype=np.float32),
    "halves": np.float32([1, 1, 0.5, 0.5]),
    "names": np.array(NAMES, object),
    "uint8_zero": np.uint8(0),
    "int8_zero": np.int8(-128),
    **{
        name: np.float32(value)
        for name, value in {"0": 0, "1": 1, "2": 2, "100": 100, "255": 255, "step": 1 / 255}.items()
    },
}


def softmax(values):
    return np.exp(values) / np.exp(values).sum()


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def network(before=(), after=(), outputs=None, image=("n", 3, 16, 16), **constants):
    """`before` leads from x to `planes`, whose means are `f`, and `after` from there to the outputs."""
    nodes = [*(before or [node("Identity", "x", "planes")]), node("GlobalAveragePool", "planes", "pooled")]
    nodes += [node("Flatten", "pooled", "f"), *(after or [node("MatMul", "f eye", "y")])]
    used = {name: value for name, value in (CONSTANTS | constants).items() if any(name in each.input for each in nodes)}
    shape = image if isinstance(image[0], list) else list(image)
    proto = graph(nodes, {"x": shape}, outputs or {"y": ["n", 3]}, used, 13)
    proto.opset_import.extend([helper.make_opsetid("ai.onnx.ml", 2)] * any(each.domain for each in nodes))
    return proto


def ml(op, inputs, output, **attributes):
    return node(op, inputs, output, domain="ai.onnx.ml", **attributes)


def custom_vision():
    """Blue first, from 0 to 255, with a scaler in front and the labels behind."""
    before = [node("ImageScaler", "x", "planes", scale=1 / 255, bias=[0.0] * 3)]
    after = [node("MatMul", "f backwards", "l"), node("Softmax", "l", "p"), node("ArgMax", "p", "best", axis=1)]
    after += [
        ml("ArrayFeatureExtractor", "names best", "classLabel"),
        ml("ZipMap", "p", "loss", classlabels_strings=NAMES),
    ]
    proto = network(
        before, after, {"classLabel": ([1, "n"], TensorProto.STRING)}, backwards=np.float32(np.eye(3)[::-1])
    )
    pairs = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    proto.graph.output.append(helper.make_value_info("loss", helper.make_sequence_type_proto(pairs)))
    helper.set_model_props(proto, {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"})
    return proto


def quantised(kind, zero):
    before = [
        node("DequantizeLinear", f"x step {zero}", "real"),
        node("Transpose", "real", "planes", perm=[0, 3, 1, 2]),
    ]
    after = [node("Softmax", "f", "p"), node("QuantizeLinear", f"p step {zero}", "y")]
    return network(before, after, {"y": ([1, 3], kind)}, ([1, 16, 16, 3], kind))


def row_of(shape):
    """Its first score is the mean of the first third of its input."""
    size = int(np.prod(shape))
    weights = np.float32(np.outer(np.arange(size) < size // 3, [1 / (size // 3), 0]))
    nodes = [node("Flatten", "x", "row"), node("MatMul", "row w", "y")]
    return graph(nodes, {"x": ["n", *shape]}, {"y": ["n", 2]}, {"w": weights}, 13)


GREY_OF_ANY_SIZE = graph(
    [node("ReduceMean", "x", "a", axes=[1, 2]), node("Flatten", "a", "y")],
    {"x": ["n", "h", "w"]},
    {"y": ["n", 1]},
    opset=13,
)
NORMALISE = [node("Sub", "a mean", "b"), node("Div", "b std", "planes")]
TWO_HEADS = network(
    after=[node("MatMul", "f two_of", "a"), node("MatMul", "f eye", "b")], outputs={"a": ["n", 2], "b": ["n", 3]}
)
LABEL_ONLY = [
    node("ArgMax", "f", "best", axis=1),
    ml("LabelEncoder", "best", "y", keys_int64s=[2, 0, 1], values_strings=["blue", "red", "green"]),
]
CASES = {
    "custom vision": (custom_vision(), "", softmax(SHARES)),
    "label only": (network(after=LABEL_ONLY, outputs={"y": (["n", 1], TensorProto.STRING)}), PLAIN, softmax(SHARES)),
    "quantised uint8": (quantised(TensorProto.UINT8, "uint8_zero"), "", softmax(SHARES)),
    "quantised int8": (quantised(TensorProto.INT8, "int8_zero"), "", softmax(SHARES)),
    "grey with no channel": (row_of([28, 28]), PLAIN, softmax([GREY, 0])),
    "grey of any size": (GREY_OF_ANY_SIZE, PLAIN + "size = 20", sigmoid(np.array([GREY]))),
    "flat grey": (row_of([784]), PLAIN, softmax([GREY, 0])),
    "flat planes": (row_of([3072]), PLAIN + 'layout = "nchw"', softmax([SHARES[0], 0])),
    "flat pixels": (row_of([3072]), PLAIN + 'layout = "nhwc"', softmax([SHARES.mean(), 0])),
    "normalises": (network([node("Identity", "x", "a"), *NORMALISE]), "", softmax(NORMALISED)),
    "rescales and normalises": (network([node("Div", "x 255", "a"), *NORMALISE]), "", softmax(NORMALISED)),
    "batch norm first": (
        network([node("BatchNormalization", "x ones noughts means variances", "planes")]),
        "",
        softmax(NORMALISED),
    ),
    "centres": (network([node("Mul", "x 2", "a"), node("Sub", "a 1", "planes")]), "", softmax(2 * SHARES - 1)),
    "takes a mean off": (
        network([node("Sub", "x caffe", "a"), node("Div", "a 100", "planes")]),
        "",
        softmax((COLOUR - [104, 117, 124]) / 100),
    ),
    "rescales behind a resize": (
        network(
            [
                node("Transpose", "x", "a", perm=[0, 3, 1, 2]),
                helper.make_node("Resize", ["a", "", "halves"], ["b"], mode="linear"),
                node("Cast", "b", "c", to=TensorProto.FLOAT),
                node("Mul", "c step", "planes"),
            ],
            image=("n", 16, 16, 3),
        ),
        "",
        softmax(SHARES),
    ),
    "scales what is normalised": (network([node("Div", "x 2", "planes")]), "", softmax(NORMALISED / 2)),
    "features named output": (
        network(
            after=[node("Identity", "f", "pooler_output"), node("MatMul", "f two_of", "head")],
            outputs={"head": ["n", 2], "pooler_output": ["n", 3]},
        ),
        PLAIN,
        softmax(SHARES[:2]),
    ),
    "features named scores": (
        network(
            after=[node("Relu", "f", "class_scores"), node("MatMul", "class_scores two_of", "z")],
            outputs={"class_scores": ["n", 3], "z": ["n", 2]},
        ),
        PLAIN,
        softmax(SHARES[:2]),
    ),
    "two heads and two labels": (TWO_HEADS, PLAIN + 'labels = ["a", "b"]', softmax(SHARES[:2])),
    "two heads and three labels": (TWO_HEADS, f"{PLAIN}labels = {NAMES}", softmax(SHARES)),
    "sigmoid times one": (
        network(after=[node("Sigmoid", "f", "p"), node("Mul", "p 1", "q"), node("Add", "q 0", "y")]),
        PLAIN,
        sigmoid(SHARES),
    ),
    "sigmoid spelled out": (
        network(after=[node("Neg", "f", "a"), node("Exp", "a", "b"), node("Add", "b 1", "c"), node("Div", "1 c", "y")]),
        PLAIN,
        sigmoid(SHARES),
    ),
    "per cent": (network(after=[node("Softmax", "f", "p"), node("Mul", "p 100", "y")]), PLAIN, 100 * softmax(SHARES)),
    "ends in swish": (
        network(after=[node("Sigmoid", "f", "p"), node("Mul", "p f", "y")]),
        PLAIN,
        softmax(SHARES * sigmoid(SHARES)),
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ends")
    for name, (proto, settings, _) in CASES.items():
        prepared(graphs.save(folder, name, proto, settings))
    with serving(folder, "--device", "cpu,opencl") as running:
        yield running


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("name", CASES)
def test_the_scores_are_right(server, name):
    image = encoded(Image.new("RGB", (40, 30), tuple(COLOUR.tolist())))
    for device in ["cpu", "opencl"]:
        answer = server.classify(image, model=name, device=device, top_k=0)
        assert answer["scores"] == pytest.approx(CASES[name][2], abs=0.005, rel=0.001)
    if name in ("custom vision", "label only"):
        assert [each["label"] for each in server.classify(image, model=name)["predictions"]] == NAMES


@pytest.mark.needs("opencl")
def test_a_tensor_has_the_shape_of_the_models_own_input(server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 784], "data": [1] * 784}
    assert server.get("/v2/models/flat grey").json()["inputs"][0]["shape"] == [-1, 784]
    answer = server.post("/v2/models/flat grey/infer", json={"inputs": [tensor]}).json()
    assert answer["outputs"][0]["data"] == pytest.approx([1, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("proto", "mention"), [(TWO_HEADS, "name one"), (row_of([3072]), "set layout"), (row_of([9]), "no image")]
)
def test_what_could_be_either_is_refused(tmp_path, proto, mention):
    with pytest.raises(UserError, match=mention):
        prepared(graphs.save(tmp_path, proto=proto, settings=PLAIN))


def test_settings_that_normalise_a_second_time_get_a_note(tmp_path):
    path = graphs.save(tmp_path, proto=CASES["normalises"][0], settings='recipe = "torchvision"')
    assert "plain pixels of [0, 1]" in prepared(path).notes[0]
