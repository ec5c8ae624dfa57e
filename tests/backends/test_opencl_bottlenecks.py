"""A depthwise convolution and the 1 x 1 ones around it, as one launch."""

import numpy as np
import pytest
from onnx import helper

from tests.support.bottleneck import bottleneck
from tests.support.graphs import node, reference
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("opencl")


@pytest.fixture(scope="module")
def launched():
    from tests.support import opencl

    runtime = opencl.Guarded()

    def check(proto, shape, **traits):
        items = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
        traits = {"is_cpu": True, "compute_units": 2, "vector_width": 4, **traits}
        found, launches = opencl.run(runtime, proto, items, channels_last=True, traits=traits)
        assert relative_difference(found, reference(proto, items)) < 1e-4
        return opencl.kernels(launches)

    return check


@pytest.mark.parametrize("seed", range(9))
def test_random_bottlenecks(launched, seed):
    rng, width = np.random.default_rng(seed), (4, 8, 16)[seed % 3]
    expands, projects = [(True, True), (False, True), (True, False)][seed // 3]
    inner, outputs = width * int(rng.integers(1, 7)), int(rng.integers(width, 70))
    shape = (1, int(rng.integers(1, 20)) if expands else inner, *rng.integers(33, 40, 2).tolist())
    kernel, strides = (rng.integers(1, most, 2).tolist() for most in (6, 3))
    window = {"kernel": kernel, "strides": strides, "pads": rng.integers(0, 3, 4).tolist()}
    proto = bottleneck(rng, shape, inner, outputs, expands=expands, projects=projects, **window)
    assert launched(proto, shape, vector_width=width) - {"map"} == {"bottleneck"}


def test_the_input_is_added_and_lines_that_do_not_fit_are_not_fused(launched):
    shape = (1, 6, 15, 17)
    proto = bottleneck(np.random.default_rng(0), shape, 12, 6, pads=[1] * 4)
    assert "Add" in [each.op_type for each in proto.graph.node]
    assert launched(proto, shape) - {"map"} == {"bottleneck"}
    assert "bottleneck" not in launched(proto, shape, local_bytes=1024)


def test_a_tensor_that_something_else_reads_is_still_written(launched):
    shape = (1, 6, 14, 14)
    proto = bottleneck(np.random.default_rng(0), shape, 8, 8, pads=[1] * 4)
    proto.graph.node.append(node("Mul", "y b", "z"))
    proto.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info("z"))
    assert launched(proto, shape) >= {"bottleneck", "product_vector"}


@pytest.mark.parametrize(("inner", "side", "stride"), [(36, 7, 1), (16, 15, 2), (20, 9, 1), (4, 8, 1)])
def test_a_small_map_is_shared_by_its_channels(launched, inner, side, stride):
    shape = (1, 5, side, side)
    proto = bottleneck(np.random.default_rng(0), shape, inner, 6, pads=[1] * 4, strides=[stride] * 2)
    assert launched(proto, shape) - {"map"} == {"bottleneck", "product_vector"}
