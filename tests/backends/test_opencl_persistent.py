"""A whole network as one launch gives what its separate launches give, however its threads are scheduled."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from tests.support import graphs
from tests.support.graphs import graph, node
from tripod_backends import ImageInput, Limits, Model
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("opencl")

IMAGE = ImageInput(name="x", height=28, width=28, scale=(0.01,), bias=(-1,))


def network():
    """It has a step for every kernel that a CPU runs."""
    rng = np.random.default_rng(0)
    shapes = {"w1": (48, 3, 3, 3), "w2": (48, 48, 3, 3), "w3": (48, 1, 3, 3), "w4": (64, 48, 1, 1)}
    shapes |= {"w5": (256, 64, 1, 1), "w6": (256, 1, 3, 3), "w7": (400, 256, 1, 1), "gain": (49,)}
    constants = {k: np.float32(rng.standard_normal(s) / np.prod(s[1:]) ** 0.5) for k, s in shapes.items()}
    constants |= {"scales": np.float32([1, 1, 0.5, 0.5]), "rows": np.array([0, 400, 49])}
    nodes = [
        node("Conv", "x w1", "a", pads=[1] * 4),
        node("Conv", "a w2", "b", pads=[1] * 4),
        node("Conv", "b w3", "c", pads=[1] * 4, group=48),
        node("Conv", "c w4", "d"),
        node("Relu", "d", "e"),
        node("Conv", "e w5", "f"),
        node("MaxPool", "f", "g", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "g w6", "h", pads=[2] * 4, dilations=[2, 2], group=256),
        node("Conv", "h w7", "i"),
        node("LRN", "i", "j", size=3),
        helper.make_node("Resize", ["j", "", "scales"], ["k"], mode="linear"),
        node("Reshape", "k rows", "l"),
        node("LayerNormalization", "l gain", "m"),
        node("Softmax", "m", "n"),
        node("ReduceMax", "n", "y", axes=[2], keepdims=0),
    ]
    return graph(nodes, {"x": ["n", 3, 28, 28]}, {"y": ["n", 400]}, constants)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = graphs.save(tmp_path_factory.mktemp("persistent"), proto=network(), settings=None)
    return Model(name="m", input=IMAGE, outputs=400, onnx_path=path, max_batch=5)


@pytest.fixture
def adapter():
    """It counts on three threads, so teams are uneven, and some threads never run beside the others."""
    from tripod_backends.opencl.adapter import OpenClAdapter

    opened = OpenClAdapter.open("opencl", Limits())
    opened.runtime.traits = replace(opened.runtime.traits, compute_units=3, spare_adders=True)
    opened.policy = replace(opened.policy, traits=opened.runtime.traits)
    return opened


@pytest.fixture
def launched(monkeypatch):
    import pyopencl as cl

    names, enqueue = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(
        cl, "enqueue_nd_range_kernel", lambda q, k, *a: names.append(k.function_name) or enqueue(q, k, *a)
    )
    return names


def expected(pixels):
    return graphs.reference(network(), IMAGE.tensor(pixels)[:, None])


def test_every_batch_is_one_launch_with_the_right_scores(adapter, model, launched):
    session = adapter.load(model)
    for images in range(5, 0, -1):
        pixels = IMAGE.sample(images, seed=images)
        launched.clear()
        scores = session.run(pixels)
        assert (launched, session.notes) == (["network"], [])
        assert relative_difference(scores, expected(pixels)) < 1e-4
        assert relative_difference(session.run(IMAGE.tensor(pixels)), scores) < 1e-4
        for _ in range(20):
            np.testing.assert_array_equal(session.run(pixels), scores)
    session.close()
    assert adapter.memory().used_bytes == 0


def test_a_driver_that_cannot_build_it_runs_separate_launches_and_says_so(adapter, model, launched, monkeypatch):
    monkeypatch.setattr("tripod_backends.opencl.persistent.persistent_source", lambda parts: "not OpenCL")
    session, pixels = adapter.load(replace(model, max_batch=1)), IMAGE.sample(1)
    assert "the network as one kernel failed to build" in session.notes[0]
    assert relative_difference(session.run(pixels), expected(pixels)) < 1e-4
    assert {"bottleneck", "depthwise", "lrn", "pool", "resample", "softmax", "winograd_input"} <= set(launched)
