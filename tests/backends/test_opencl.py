from dataclasses import replace

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import graph, node, reference
from tripod_backends import ImageInput, Limits, Model, OutOfMemory, UnsupportedModel
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("opencl")


def open_adapter(memory_bytes=None):
    from tripod_backends.opencl.adapter import OpenClAdapter

    return OpenClAdapter.open("opencl", Limits(memory_bytes=memory_bytes))


def assert_matches(runtime, nodes, shape, constants, rng, **options):
    from tests.support.opencl import kernels, run

    proto = graph(nodes, {"x": list(shape)}, {"y": None}, constants)
    items = rng.standard_normal((3, *shape), np.float32)
    found, launches = run(runtime, proto, items, **options)
    assert relative_difference(found, reference(proto, items)) < 1e-4
    return kernels(launches)


@pytest.mark.parametrize("family", ["vector", "tiled"])
@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(runtime, family, seed):
    rng = np.random.default_rng(seed)
    groups = int(rng.choice([1, 1, 2, 3, 13]))
    inputs, outputs = (1, 1) if groups == 13 else rng.integers(1, 40, 2).tolist()
    kernel, stride, dilation = (rng.integers(1, most, 2).tolist() for most in (6, 4, 3))
    weights = {"w": (groups * outputs, inputs, *kernel), "b": (groups * outputs,)}
    nodes = [
        node(
            "Conv", "x w b", "c", group=groups, strides=stride, dilations=dilation, pads=rng.integers(0, 3, 4).tolist()
        ),
        node(str(rng.choice(["Relu", "HardSwish", "Identity"])), "c", "y"),
    ]
    shape = (1, groups * inputs, *rng.integers(9, 24, 2).tolist())
    constants = {name: rng.standard_normal(size, np.float32) for name, size in weights.items()}
    assert_matches(runtime, nodes, shape, constants, rng, family=family, channels_last=True)


@pytest.mark.parametrize(
    ("family", "size", "seed"), [("vector", 2, 0), ("vector", 4, 1), ("tiled", 2, 2), ("tiled", 4, 3)]
)
def test_random_winograd_with_a_residual(runtime, family, size, seed):
    rng = np.random.default_rng(seed)
    channels = int(rng.integers(16, 50))
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Add", "c x", "d"), node("Relu", "d", "y")]
    constants = {"w": rng.standard_normal((channels, channels, 3, 3), np.float32)}
    shape = (1, channels, *rng.integers(3, 18, 2).tolist())
    kernels = assert_matches(runtime, nodes, shape, constants, rng, family=family, side=size, channels_last=True)
    assert any("winograd" in name for name in kernels)


@pytest.mark.parametrize("seed", range(10))
def test_random_convolutions_that_skip_zeros(runtime, seed, monkeypatch):
    width = (8, 16, 4)[seed % 3]  # AVX2, AVX-512 and NEON; any of them runs anywhere.
    monkeypatch.setattr(runtime, "traits", replace(runtime.traits, vector_width=width))
    rng = np.random.default_rng(seed)
    inputs, outputs = 4 * int(rng.integers(1, 12)), width * int(rng.integers(4, 12))
    kernel, stride, dilation = (rng.integers(1, most, 2).tolist() for most in (4, 3, 3))
    window = {"strides": stride, "dilations": dilation, "pads": rng.integers(0, 3, 4).tolist()}
    nodes = [
        node("Conv", "x first shift", "a"),
        node("Relu", "a", "r"),
        node("Conv", "r w b", "c", **window),
        node("Conv", "x other", "d", **window),
        node("Add", "d c", "e"),
        node("Conv", "r w", "f", **window),
        node("Add", "f e", "y"),
    ]
    shapes = {"first": (inputs, 2, 1, 1), "w": (outputs, inputs, *kernel), "other": (outputs, 2, *kernel), "b": outputs}
    constants = {name: rng.standard_normal(size, np.float32) for name, size in shapes.items()}
    # From lists that keep every entry to lists that are all empty.
    constants["shift"] = np.full(inputs, (100, 0, -1, -2, -100)[seed % 5], np.float32)
    shape = (1, 2, *rng.integers(6, 20, 2).tolist())
    kernels = assert_matches(runtime, nodes, shape, constants, rng, sparse=4 - seed % 2, channels_last=True)
    assert "product_sparse" in kernels or not runtime.traits.is_cpu


@pytest.fixture(params=[3, 4], ids=["four pixels", "two pixels"])
def sparse(request):
    return {"sparse": request.param, "traits": {"vector_width": 8}}


def test_skipping_zeros_keeps_a_nan_in_its_own_pixel(runtime, sparse):
    from tests.support.opencl import run

    nodes = [node("Conv", "x first", "a"), node("Relu", "a", "r"), node("Conv", "r w", "y")]
    constants = {"first": np.ones((4, 1, 1, 1), np.float32), "w": np.ones((48, 4, 1, 1), np.float32)}
    items = np.zeros((1, 1, 1, 4, 6), np.float32)
    items[..., 1, 3] = np.nan
    found, _ = run(runtime, graph(nodes, {"x": [1, 1, 4, 6]}, {"y": None}, constants), items, **sparse)
    np.testing.assert_array_equal(found.reshape(48, 4, 6), np.broadcast_to(items[0, 0], (48, 4, 6)))


def test_skipping_zeros_in_several_bands_and_chunks(runtime, sparse):
    rng = np.random.default_rng(0)
    nodes = [node("Conv", "x first", "a"), node("Relu", "a", "r"), node("Conv", "r w", "y")]
    shapes = {"first": (260, 2, 1, 1), "w": (80, 260, 1, 1)}
    constants = {name: rng.standard_normal(size, np.float32) for name, size in shapes.items()}
    assert_matches(runtime, nodes, (1, 2, 38, 46), constants, rng, channels_last=True, **sparse)


@pytest.mark.parametrize("family", ["vector", "tiled"])
@pytest.mark.parametrize("seed", range(3))
def test_random_attention(runtime, family, seed):
    rng = np.random.default_rng(seed)
    heads, tokens, width = (int(rng.integers(1, most)) for most in (4, 70, 40))
    nodes = [
        node("MatMul", "x w", "q"),
        node("Transpose", "x", "k", perm=[0, 1, 3, 2]),
        node("MatMul", "q k", "a"),
        node("Softmax", "a", "p"),
        node("MatMul", "p x", "y"),
    ]
    constants = {"w": rng.standard_normal((width, width), np.float32) / width}
    kernels = assert_matches(runtime, nodes, (1, heads, tokens, width), constants, rng, family=family)
    assert ("product_vector" in kernels) == (family == "vector")


def test_every_unsupported_node_is_named(tmp_path):
    nodes = [node("Hardmax", "x", "a"), node("Relu", "a", "b"), node("Cosh", "b", "c"), node("Flatten", "c", "y")]
    path = graphs.save(tmp_path, proto=graph(nodes, {"x": ["n", 3, 2, 2]}, {"y": ["n", 12]}))
    with pytest.raises(UnsupportedModel, match=r"Hardmax_a.*Cosh_c.*--fallback cpu"):
        open_adapter().load(Model(name="m", input=ImageInput(name="x", height=2, width=2), outputs=12, onnx_path=path))


def test_a_refused_launch_steps_down_to_a_smaller_tile(tmp_path, monkeypatch):
    import pyopencl as cl

    from tests.support.plugins.faulty_opencl import driver_error

    enqueue, refusals, most = cl.enqueue_nd_range_kernel, [], 4

    def limited(queue, kernel, size, group):
        if group[0] > most and kernel.function_name != "probe":
            refusals.append(group[0])
            raise driver_error(cl.status_code.OUT_OF_RESOURCES)
        return enqueue(queue, kernel, size, group)

    monkeypatch.setenv("TRIPOD_OPENCL_KERNELS", "tiled")
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", limited)
    model = graphs.network_model(tmp_path, max_batch=1)
    pixels, adapter = model.input.sample(1), open_adapter()
    assert (
        relative_difference(adapter.load(model).run(pixels), graphs.network_scores(model.input.tensor(pixels))) < 1e-3
    )
    assert refusals
    most = 0
    with pytest.raises(UnsupportedModel, match=r"layer .*, kernel .*OUT_OF_RESOURCES with a work-group of 1"):
        adapter.load(model)


def test_memory_pressure_costs_batch_then_winograd_then_the_model(tmp_path):
    path = graphs.save(tmp_path, "wide", graphs.network(width=64))
    model = replace(graphs.network_model(tmp_path), onnx_path=path)
    pixels, used = model.input.sample(1), [None]
    expected = graphs.network_scores(model.input.tensor(pixels), width=64)
    sizes = []
    with pytest.raises(OutOfMemory, match="raise --memory-limit"):
        while True:
            adapter = open_adapter(used[-1] and used[-1] - 1)
            session = adapter.load(replace(model, max_batch=2))
            assert relative_difference(session.run(pixels), expected) < 1e-3
            used.append(adapter.memory().used_bytes)
            sizes.append(session.max_batch)
    assert sizes[:2] == [2, 1] and len(sizes) > 2
