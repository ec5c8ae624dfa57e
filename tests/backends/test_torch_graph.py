"""Lowered ONNX graphs on torch: what ONNX's own cases, each of one node and one item, do not reach."""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import graph, node, reference
from tripod_backends import Limits, UnsupportedModel
from tripod_backends.cpu.adapter import CpuAdapter
from tripod_backends.graph.steps import Attention, MatMul, Softmax
from tripod_backends.tolerance import relative_difference, tolerance

pytestmark = pytest.mark.needs("torch")


def difference(nodes, shape, constants=None, *, gain=1, dtype="float32", **options):
    import torch

    from tests.support.torch_graphs import run

    proto = graph(nodes, {"x": list(shape)}, {"y": None}, constants)
    items = np.float32(gain) * np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    return relative_difference(run(proto, items, getattr(torch, dtype), **options), reference(proto, items))


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions_and_pools(seed):
    rng = np.random.default_rng(seed)
    groups, (inputs, outputs) = int(rng.choice([1, 1, 2, 5])), rng.integers(1, 9, 2).tolist()

    def window(least):
        kernel, strides, dilations = (rng.integers(*span, 2).tolist() for span in ((least, 4), (1, 3), (1, 3)))
        pads = rng.integers(0, kernel * 2).tolist()
        return {"kernel_shape": kernel, "strides": strides, "pads": pads}, dilations

    (first, dilations), (second, _) = window(1), window(2)
    pool = [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})][seed % 3]
    nodes = [
        node("Conv", "x w b", "c", group=groups, dilations=dilations, **first),
        node(str(rng.choice(["Relu", "HardSwish", "Identity"])), "c", "d"),
        node(pool[0], "d", "y", **second, **pool[1]),
    ]
    shapes = {"w": (groups * outputs, inputs, *first["kernel_shape"]), "b": (groups * outputs,)}
    constants = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    shape = (1 + seed % 2, groups * inputs, *rng.integers(12, 20, 2).tolist())
    assert difference(nodes, shape, constants, channels_last=seed % 4 < 2) < 1e-5


@pytest.mark.needs("pyopencl")
@pytest.mark.parametrize(("dtype", "precision"), [("float32", "fp32"), ("float16", "fp16"), ("bfloat16", "bf16")])
def test_every_kind_of_step_in_one_graph(dtype, precision):
    import torch

    from tests.support.every_kernel import SHAPE, network
    from tests.support.torch_graphs import run

    items = np.random.default_rng(1).standard_normal((3, *SHAPE), np.float32)
    found = run(network(), items, getattr(torch, dtype), channels_last=True)
    assert relative_difference(found, reference(network(), items)) < tolerance(precision)


MASK = np.where(np.random.default_rng(2).random((2, 1, 5, 5)) < 0.3, np.finfo(np.float32).min, 0).astype(np.float32)
CONSTANTS = {
    "root": np.float32(0.6),
    "eight": np.float32(8),
    "zero": np.float32(0),
    "bias": np.random.default_rng(3).standard_normal((1, 3, 5, 5), np.float32),
    "mask": (MASK * (1 - np.eye(5, dtype=np.float32)))[None],
    "windows": np.array([1, 2, 3, 5, 5]),
    "heads": np.array([2, 3, 5, 5]),
}
PRODUCT, SOFTMAX = node("MatMul", "q kt", "a"), node("Softmax", "s", "p")
SPELLINGS = {
    "as torch exports it": [
        node("Mul", "q root", "q2"),
        node("Mul", "root kt", "k2"),
        node("MatMul", "q2 k2", "s"),
        node("Softmax", "s", "raw"),
        node("IsNaN", "raw", "bad"),
        node("Where", "bad zero raw", "p"),
    ],
    "divided afterwards": [PRODUCT, node("Div", "a eight", "s"), SOFTMAX],
    "with a bias that is scaled too": [PRODUCT, node("Add", "bias a", "b"), node("Mul", "b root", "s"), SOFTMAX],
    "in masked windows": [
        PRODUCT,
        node("Add", "a bias", "b"),
        node("Reshape", "b windows", "c"),
        node("Add", "c mask", "d"),
        node("Reshape", "d heads", "s"),
        SOFTMAX,
    ],
    "not: over another axis": [node("MatMul", "q kt", "s"), node("Softmax", "s", "p", axis=2)],
    "not: with a computed mask": [PRODUCT, node("Tanh", "a", "b"), node("Add", "a b", "s"), SOFTMAX],
    "not: with a divided constant": [PRODUCT, node("Exp", "a", "b"), node("Div", "eight b", "s"), SOFTMAX],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_is_one_call(spelling):
    from tests.support.torch_graphs import program

    nodes = [
        node("Transpose", "x", "all", perm=[0, 2, 1, 3]),
        node("Split", "all", "q k v", axis=3),
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        *SPELLINGS[spelling],
        node("MatMul", "p v", "o"),
        node("Transpose", "o", "y", perm=[0, 2, 1, 3]),
    ]
    shape = (2, 5, 3, 12)
    kinds = [type(step) for step in program(graph(nodes, {"x": list(shape)}, {"y": None}, CONSTANTS), shape).steps]
    assert {MatMul, Softmax} <= set(kinds) if spelling.startswith("not") else kinds == [Attention]
    assert difference(nodes, shape, CONSTANTS) < 1e-5
    if not spelling.startswith("not"):
        assert difference(nodes, shape, CONSTANTS, dtype="float16") < tolerance("fp16")


SQUARES = [node("Pow", "centred two", "squares"), node("ReduceMean", "squares", "variance", axes=[-1])]
DIVIDED = [node("Add", "variance tiny", "safe"), node("Sqrt", "safe", "size"), node("Div", "centred size", "y")]
PAST_FP16 = {
    "layer norm": [node("ReduceMean", "x", "mean", axes=[-1]), node("Sub", "x mean", "centred"), *SQUARES, *DIVIDED],
    "rms norm": [node("Identity", "x", "centred"), *SQUARES, *DIVIDED],
    "sum": [node("Abs", "x", "sizes"), node("ReduceSum", "sizes", "total"), node("Div", "x total", "y")],
}


@pytest.mark.parametrize("name", PAST_FP16)
def test_reductions_are_in_fp32(name):
    constants = {"two": np.float32(2), "tiny": np.float32(1e-12)}
    assert difference(PAST_FP16[name], (1, 4, 512), constants, gain=1000, dtype="float16") < 2e-3


def test_a_graph_that_cannot_be_lowered_names_its_node_and_the_other_engine(tmp_path):
    proto = graphs.network()
    proto.graph.node[-1].output[0] = "flat"
    proto.graph.node.append(node("Hardmax", "flat", "y"))
    model = graphs.network_model(tmp_path, engine="torch")
    graphs.save(tmp_path, "network", proto, None)
    with pytest.raises(UnsupportedModel, match=r"Hardmax_y.*--engine onnxruntime"):
        CpuAdapter.open("cpu", Limits()).load(model)
