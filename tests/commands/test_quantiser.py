"""A quantised model stays close to its original, on images that it has not seen."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import graphs
from tests.support.graphs import graph, node
from tripod.quantising import quantiser
from tripod.quantising.rounding import passing_errors_on
from tripod_backends import ImageInput, Model
from tripod_backends.tolerance import relative_difference

IMAGE = ImageInput(name="x", height=8, width=8, scale=(1 / 255,))
LAYERS = {
    "conv": ([node("Conv", "r w b", "c", pads=[1] * 4)], (32, 96, 3, 3)),
    "conv without bias": ([node("Conv", "r w", "c")], (32, 96, 1, 1)),
    "grouped": ([node("Conv", "r w b", "c", group=2)], (32, 48, 3, 3)),
    "matmul": ([node("Transpose", "r", "t", perm=[0, 2, 3, 1]), node("MatMul", "t w", "c")], (96, 32)),
}


@pytest.fixture(autouse=True)
def _logging_stays_on(monkeypatch):
    monkeypatch.setattr(quantiser.logging, "disable", lambda level: None)


def quantise(path, outputs, output):
    model = Model(name="m", input=IMAGE, outputs=outputs, onnx_path=path)
    quantiser.Quantiser().run(model, [each.tobytes() for each in IMAGE.sample(24)], output, portable=True)


def scores(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": IMAGE.tensor(IMAGE.sample(16, seed=1))})[0]


@pytest.mark.parametrize("layer", LAYERS)
def test_the_error_shrinks_and_weights_keep_to_seven_bits(tmp_path, monkeypatch, layer):
    rng, (nodes, shape) = np.random.default_rng(0), LAYERS[layer]
    weights = rng.standard_normal(shape, np.float32)
    # One large weight makes the steps coarse for the rest. Its channel is always zero.
    weights[(0,) if layer == "matmul" else (slice(None), 0)] = 25
    first = np.abs(rng.standard_normal((96, 3, 1, 1), np.float32))
    first[::48] = 0
    constants = {"first": first, "w": weights, "b": np.zeros(32, np.float32), "last": np.eye(32, dtype=np.float32)}
    nodes = [
        node("Conv", "x first", "a"),
        node("Relu", "a", "r"),
        *nodes,
        node("ReduceMean", "c", "m", axes=[1, 2] if layer == "matmul" else [2, 3], keepdims=0),
        node("Gemm", "m last", "y"),
    ]
    path = graphs.save(tmp_path, proto=graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 32]}, constants))

    def error(file):
        quantise(path, 32, file)
        return np.abs(scores(file) - scores(path)).mean()

    refined = error(tmp_path / "refined.onnx")
    stored = {each.name: each for each in onnx.load(tmp_path / "refined.onnx").graph.initializer}
    assert np.abs(onnx.numpy_helper.to_array(stored["w_quantized"])).max() <= 64
    monkeypatch.setattr(quantiser, "refine", lambda *_: None)
    assert refined < 0.7 * error(tmp_path / "plain.onnx")


def test_a_residual_stream_with_an_outlier_stays_in_float(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"embed": (3, 16), "inner": (16, 16), "head": (16, 4)}
    constants = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    constants["outlier"], constants["head"][0] = np.float32([5000] + [0] * 15), 0
    nodes = [
        node("Transpose", "x", "tokens", perm=[0, 2, 3, 1]),
        node("MatMul", "tokens embed", "a"),
        node("Add", "a outlier", "stream"),
        node("Tanh", "stream", "b"),
        node("MatMul", "b inner", "c"),
        node("Add", "stream c", "d"),
        node("ReduceMean", "d", "m", axes=[1, 2], keepdims=0),
        node("MatMul", "m head", "y"),
    ]
    path = graphs.save(tmp_path, proto=graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 4]}, constants))
    quantise(path, 4, tmp_path / "int8.onnx")
    assert 0 < relative_difference(scores(tmp_path / "int8.onnx"), scores(path)) < 0.05


def test_pooled_features_are_not_held_to_256_levels(tmp_path):
    weights = np.abs(np.random.default_rng(0).standard_normal((96, 3, 1, 1), np.float32))
    nodes = [node("Conv", "x w", "a"), node("Relu", "a", "b"), node("GlobalAveragePool", "b", "c")]
    nodes += [node("Flatten", "c", "d"), node("Gemm", "d same", "y")]
    constants = {"w": weights, "same": np.eye(96, dtype=np.float32)}
    path = graphs.save(tmp_path, proto=graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 96]}, constants))
    quantise(path, 96, tmp_path / "int8.onnx")
    found = scores(tmp_path / "int8.onnx")
    assert len(np.unique(found)) > 256
    assert 0 < relative_difference(found, scores(path)) < 0.02


@pytest.mark.parametrize("spread", [np.eye(70), np.zeros((70, 70))])
def test_unrelated_or_dead_channels_are_rounded_plainly(spread):
    exact = 30 * np.random.default_rng(0).standard_normal((5, 70, 2), np.float32)
    np.testing.assert_array_equal(passing_errors_on(exact, spread, 1000, 64), np.rint(exact).clip(-64, 64))
