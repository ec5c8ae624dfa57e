"""The quick part of `make bench-kernels`: no kernel that a GPU vendor's compiler rejects or spills can land."""

import os
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from benchmarks import kernels, vendors
from tests.support import architectures
from tests.support.graphs import graph, node
from tests.support.quantised import Quantised
from tripod_backends import ImageInput
from tripod_backends.graph.halving import halved
from tripod_backends.graph.lowering import lower
from tripod_backends.graph.static import specialise
from tripod_backends.opencl.schedule import Policy, schedule

pytestmark = pytest.mark.needs("pyopencl")
SHARES = {"NVIDIA": 0.75, "AMD": 0.68, "Intel": 0.58}
IMAGE = ImageInput(name="x", height=28, width=28, channels=128)
_OF_CPUS = {
    "balance",
    "network",
    "bottleneck",
    "depthwise",
    "list_nonzero",
    "probe",
    "product_sparse",
    "product_vector",
}
_SHORT_ROWS = {"softmax", "layer_norm"}


@pytest.fixture(autouse=True)
def _compilers():
    if reason := vendors.lacking():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def network(quantised=False):
    """Layers of a real size that between them take every kernel which a GPU gets."""
    shapes = {"w1": (128, 128, 3, 3), "w2": (512, 128, 3, 3), "w3": (512, 1, 3, 3), "w4": (1000, 512), "gain": (512,)}
    made = Quantised({name: np.ones(shape, np.float32) for name, shape in shapes.items()}, enabled=quantised)
    made.nodes += [node("Conv", "x w1", "a", pads=[1] * 4), node("Add", "a x", "b"), node("Relu", "b", "c")]
    made.rounded("c", "d", 0.1, 0)
    made.nodes.append(node("Conv", f"d {made.weights('w2')}", "heavy", pads=[1] * 4, strides=[2, 2]))
    made.rounded("heavy", "e", 0.1, 9)
    made.nodes += [
        node("Conv", "e w3", "f", group=512, pads=[1] * 4),
        node("MaxPool", "f", "g", kernel_shape=[2, 2]),
        helper.make_node("Resize", ["g", "", "doubled"], ["larger"], mode="cubic"),
        node("LRN", "larger", "h", size=3),
        node("GlobalAveragePool", "h", "i"),
        node("Flatten", "i", "j"),
        node("LayerNormalization", "j gain", "k"),
        node("Gelu", "k", "l"),
        node("Gemm", "l w4", "m", transB=1),
        node("Softmax", "m", "y"),
    ]
    constants = {**made.constants, "doubled": np.float32([1, 1, 2, 2])}
    proto = graph(made.nodes, {"x": list(IMAGE.shape(1))}, {"y": None}, constants, opset=20)
    return lower(specialise(proto, IMAGE.shape(1)), (0, 2, 3, 1))


def planned(program, traits):
    return schedule(program, Policy(traits=traits, family="tiled"), IMAGE, kernels.BATCH)


def heavy(program, traits):
    return next(each for each in planned(program, traits).plans[-1].launches if each.layer == "Conv_heavy")


def one_of_each_kernel(traits):
    return {launch.kernel: launch for launch in planned(network(), traits).launches}


def assert_no_spill(target, launches):
    counts = kernels.counted(target, launches, jobs=2)
    assert [each.kernel for each in launches if counts[kernels.key(each)].spilled_bytes] == []


@pytest.mark.parametrize("target", vendors.TARGETS, ids=str)
def test_a_heavy_layer_is_mostly_multiply_adds(target):
    counts = target.compile(heavy(network(), target.traits))[1]
    assert SHARES[target.vendor] <= counts.share < 1
    assert counts.spilled_bytes == 0 < counts.waits <= 4


@pytest.mark.parametrize("target", vendors.TARGETS[::2], ids=str)
def test_every_kernel_builds_without_a_spill_in_every_format(target):
    narrow = [heavy(program, target.traits) for program in (halved(network()), network(quantised=True))]
    assert_no_spill(target, [*one_of_each_kernel(target.traits).values(), *narrow])


@pytest.mark.parametrize(
    ("target", "shape", "columns", "activation"),
    [(vendors.TARGETS[1], (1, 16, 112, 112), 96, "Relu"), (vendors.TARGETS[3], (1, 768, 14, 14), 3072, "Gelu")],
    ids=["a sum of one slice", "a long activation"],
)
def test_sums_stay_in_registers(target, shape, columns, activation):
    nodes, weights = [node("Conv", "x w", "a"), node(activation, "a", "y")], np.ones((columns, shape[1], 1, 1))
    proto = graph(nodes, {"x": list(shape)}, {"y": None}, {"w": np.float32(weights)}, opset=20)
    plans = schedule(lower(specialise(proto, shape), (0, 2, 3, 1)), Policy(traits=target.traits, family="tiled"))
    products = [each for each in plans.launches if each.flops]
    assert all(each.spilled_bytes == 0 and each.waits <= 4 for each in kernels.counted(target, products).values())


def test_the_network_leaves_out_no_kernel_of_a_gpu():
    from tests.support.every_kernel import all_kernels

    compiled = {name for target in vendors.TARGETS[::2] for name in one_of_each_kernel(target.traits)}
    assert all_kernels() - compiled == _OF_CPUS | _SHORT_ROWS


def test_a_rejection_and_a_spill_are_both_seen():
    target = vendors.TARGETS[2]
    launch = heavy(network(), target.traits)
    with pytest.raises(vendors.Rejected, match="AMD gfx1030 rejects product_tiled of Conv_heavy"):
        kernels.counted(target, [replace(launch, defines={**launch.defines, "SLICE": "undeclared"})])
    greedy = {"LANES_DOWN": 8, "LANES_ACROSS": 8, "ROWS": 16, "VECTORS": 4, "SLICE": 8}
    assert target.compile(replace(launch, defines={**launch.defines, **greedy}))[1].spilled_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (vendors.TARGETS[0], "IDP.4A"),
        (vendors.TARGETS[1], "v_dot4_i32_i8"),
        (replace(vendors.TARGETS[2], architecture="gfx1100", traits=replace(vendors.GPU, dot="amd_mixed")), "v_dot4"),
    ],
    ids=str,
)
def test_quantised_layers_use_the_dot_product_instruction(target, instruction):
    assert instruction in target.compile(heavy(network(quantised=True), target.traits))[0]


@pytest.mark.slow
@pytest.mark.parametrize("target", vendors.TARGETS, ids=str)
def test_resnet_50_reaches_its_share(target):
    program = lower(specialise(architectures.zoo("resnet50"), (1, 3, 224, 224)), (0, 2, 3, 1))
    one, many = kernels.summaries(target, program, ImageInput(name="x", height=224, width=224), jobs=2).values()
    assert one.spills == many.spills == []
    assert many.share >= SHARES[target.vendor] and one.fewest_groups >= 40
