"""fp16 and quantised models on OpenCL."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.graphs import graph, node, reference
from tests.support.quantised import exact_reference, quantised_by_onnx_runtime
from tripod_backends import Limits, UnsupportedModel
from tripod_backends.tolerance import relative_difference, tolerance

pytestmark = pytest.mark.needs("opencl")
FAMILIES = ["vector", pytest.param("tiled", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def run():
    from tests.support import opencl

    runtime = opencl.Guarded()
    return lambda *given, **named: opencl.run(runtime, *given, **named)


def test_a_session_says_how_it_computes(tmp_path):
    from tripod_backends.opencl.adapter import OpenClAdapter

    adapter, model = OpenClAdapter.open("opencl", Limits()), graphs.network_model(tmp_path)
    adapter.policy = replace(adapter.policy, traits=replace(adapter.policy.traits, half_arithmetic=False))
    assert "stored as fp16 and computed in fp32" in adapter.load(replace(model, precision="fp16")).notes[-1]
    assert "0 widen int8 weights and 3 have float weights" in adapter.load(replace(model, quantised=True)).notes[-1]


def test_a_spelled_out_layer_norm_does_not_overflow_at_fp16(run):
    nodes = [
        node("Relu", "x", "r"),
        node("ReduceMean", "r", "mean", axes=[-1]),
        node("Sub", "r mean", "centred"),
        node("Mul", "centred centred", "squares"),
        node("ReduceMean", "squares", "variance", axes=[-1]),
        node("Add", "variance epsilon", "safe"),
        node("Sqrt", "safe", "deviation"),
        node("Div", "centred deviation", "y"),
    ]
    proto = graph(nodes, {"x": [2, 16]}, {"y": None}, {"epsilon": np.float32(1e-12)})
    items = 3000 * np.random.default_rng(0).standard_normal((1, 2, 16), np.float32)
    items[0, 1] = 0
    found, launches = run(proto, items, half=True)
    assert relative_difference(found, reference(proto, items)) < tolerance("fp16")
    assert launches[0].defines["Y_TYPE"] == "half"


def small_network():
    rng = np.random.default_rng(0)
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (8, 8, 1, 1), "w4": (5, 16), "b4": (5,)}
    constants = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    nodes = [
        node("Conv", "x w1 b1", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "c w2", "d", group=8, pads=[1] * 4),
        node("Conv", "d w3", "e"),
        node("Add", "c e", "f"),
        node("Concat", "f d", "g", axis=1),
        node("GlobalAveragePool", "g", "h"),
        node("Flatten", "h", "i"),
        node("Gemm", "i w4 b4", "y", transB=1),
    ]
    return graph(nodes, {"x": [1, 3, 8, 8]}, {"y": [1, 5]}, constants)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        ("QOperator", "QUInt8", "QInt8", True),
        pytest.param("QOperator", "QUInt8", "QUInt8", False, marks=pytest.mark.slow),
        pytest.param("QDQ", "QUInt8", "QInt8", True, marks=pytest.mark.slow),
        ("QDQ", "QUInt8", "QUInt8", False),
        pytest.param("QDQ", "QInt8", "QInt8", False, marks=pytest.mark.slow),
    ],
)
def test_what_onnx_runtime_quantises_runs_in_bytes(run, tmp_path, family, form, activations, weights, per_channel):
    from onnxruntime.quantization import QuantFormat, QuantType

    rng = np.random.default_rng(1)
    items = rng.standard_normal((4, 1, 3, 8, 8), np.float32) + rng.standard_normal((4, 1, 3, 1, 1), np.float32)
    types = {"activation_type": QuantType[activations], "weight_type": QuantType[weights], "reduce_range": True}
    proto = quantised_by_onnx_runtime(
        small_network(), items, tmp_path, quant_format=QuantFormat[form], per_channel=per_channel, **types
    )
    assert ("QLinearConv" in [each.op_type for each in proto.graph.node]) == (form == "QOperator")
    found, launches = run(proto, items, family, channels_last=True, traits={"dot": "plain"})
    expected = exact_reference(proto, items)
    # Where a value is half-way between two of its 256 steps, either is right.
    assert relative_difference(found, expected) < 0.02 < relative_difference(expected[1:], expected[:-1])
    assert np.isclose(found, expected, atol=1e-4).mean() > 0.7
    products = [each.defines for each in launches if "W_ROW" in each.defines]
    assert len(products) == 3 and {each["W_TYPE"] for each in products} <= {"char", "int"}
    assert ("int" in [each["W_TYPE"] for each in products]) == (family == "tiled" and weights == "QInt8")
    assert [each.defines["Y_TYPE"] for each in launches if each.kernel.startswith(("pool", "depth"))] == ["char"] * 2


def test_rounding_goes_to_even_saturates_and_leaves_other_readers_the_floats(run):
    nodes = [
        node("Neg", "x", "a"),
        node("QuantizeLinear", "a scale zero", "b"),
        node("DequantizeLinear", "b scale zero", "c"),
        node("Concat", "c a", "y", axis=0),
    ]
    proto = graph(nodes, {"x": [7]}, {"y": None}, {"scale": np.float32(2), "zero": np.uint8(3)})
    values = np.float32([1, 3, 5, -1, -3, -1000, 1000])
    assert run(proto, -values[None])[0].tolist() == [[0, 4, 4, 0, -4, -6, 504, *values]]


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        (node("DynamicQuantizeLinear", "x", "a scale zero"), "DynamicQuantizeLinear: no kernel"),
        (node("QuantizeLinear", "x scales zeros", "a", axis=0), "more than one scale"),
    ],
)
def test_other_kinds_of_quantising_are_refused_by_name(run, first, reason):
    constants = {"scales": np.float32([1, 2]), "zeros": np.uint8([0, 0])}
    proto = graph([first, node("Cast", "a", "y", to=onnx.TensorProto.FLOAT)], {"x": [2]}, {"y": None}, constants)
    with pytest.raises(UnsupportedModel, match=reason):
        run(proto, np.ones((1, 2), np.float32))
