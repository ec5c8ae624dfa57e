"""Lowered operators against ONNX Runtime, in what ONNX's own cases lack: batches, channels-last data and fusion."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.graphs import graph, node, reference
from tripod_backends import UnsupportedModel
from tripod_backends.graph.lowering import lower
from tripod_backends.graph.static import specialise
from tripod_backends.graph.steps import Conv, Map, Resample
from tripod_backends.tolerance import relative_difference, tolerance

needs = pytest.mark.needs
SHAPE = (1, 8, 6, 5)
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def model(nodes, constants=None, opset=19, shape=SHAPE):
    return graph(nodes, {"x": list(shape)}, {"y": None}, constants, opset)


def steps(proto):
    return lower(specialise(proto, SHAPE), (0, 2, 3, 1)).steps


def difference_on_torch(proto, shape=SHAPE, **options):
    from tests.support.torch_graphs import run

    items = random(2, *shape)
    return relative_difference(run(proto, items, **options), reference(proto, items))


def resize(source, result, target, **attributes):
    """A constant whose name starts with "size" gives sizes, and any other gives scales."""
    inputs = [source, "", "", target] if target.startswith("size") else [source, "", target]
    return helper.make_node("Resize", inputs, [result], name=f"Resize_{result}", **attributes)


GROUP_NORM = model(
    [
        node("Add", "x far", "a"),
        node("Reshape", "a groups", "b"),
        node("InstanceNormalization", "b ones zeros", "c"),
        node("Reshape", "c shape", "d"),
        node("Mul", "d gain", "e"),
        node("Add", "e shift", "f"),
        node("Relu", "f", "y"),
    ],
    {
        "far": np.float32(5),
        "groups": np.array([0, 2, -1]),
        "ones": np.ones(2, np.float32),
        "zeros": np.zeros(2, np.float32),
        "shape": np.array(SHAPE),
        "gain": random(8, 1, 1),
        "shift": random(1, 8, 1, 1),
    },
)
TRANSPOSED = model(
    [
        node("ConvTranspose", "x w", "a", group=2, strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 0]),
        node("Add", "a shift", "b"),
        node("Relu", "b", "y"),
    ],
    {"w": random(8, 3, 4, 3), "shift": random(6, 1, 1)},
)
GRAPHS = {
    "group norm": GROUP_NORM,
    "transposed convolution": TRANSPOSED,
    "resize": model(
        [resize("x", "a", "scales"), resize("a", "y", "sizes", mode="cubic", antialias=1)],
        {"scales": np.float32([1, 1, 2, 2]), "sizes": np.array([1, 8, 5, 13])},
    ),
    "unfold and fold": model(
        [
            node("Pad", "x pads", "a", mode="reflect"),
            node("Gather", "a windows", "b", axis=2),
            node("Reshape", "b patches", "c"),
            node("Col2Im", "c image block", "y", strides=[1, 2], pads=[0, 1, 0, 0]),
        ],
        {
            "pads": np.array([0, 0, 1, 1, 0, 0, 1, 0]),
            "windows": np.arange(3)[:, None] + np.arange(0, 6, 2),
            "patches": np.array([1, 48, 9]),
            "image": np.array([5, 5]),
            "block": np.array([3, 2]),
        },
    ),
    "more axes than a kernel walks": model(
        [
            node("Concat", "x x x", "a", axis=3),
            node("Reshape", "a axes", "b"),
            node("Transpose", "b", "c", perm=[6, 4, 2, 0, 5, 3, 1]),
            node("Relu", "c", "y"),
        ],
        {"axes": np.array([2, 2, 2, 2, 3, 3, 5])},
    ),
    "conditions": model(
        [
            node("Sign", "x", "signs"),
            node("Equal", "signs one", "positive"),
            node("Greater", "x limits", "large"),
            node("Or", "positive large", "either"),
            node("Cast", "large", "counted", to=TensorProto.FLOAT),
            node("Where", "either counted x", "y"),
        ],
        {"one": np.float32(1), "limits": np.float32([-9, 9, 0, -9, 9])},
    ),
}


@needs("torch")
@pytest.mark.parametrize("name", GRAPHS)
def test_on_torch(name):
    import torch

    assert difference_on_torch(GRAPHS[name], channels_last=True) < 1e-5
    assert difference_on_torch(GRAPHS[name], channels_last=True, dtype=torch.float16) < tolerance("fp16")


@needs("opencl")
@pytest.mark.parametrize(("family", "half"), [("vector", False), ("tiled", True)])
@pytest.mark.parametrize("name", GRAPHS)
def test_on_opencl(runtime, name, family, half):
    from tests.support import opencl

    items = random(2, *SHAPE)
    found, _ = opencl.run(runtime, GRAPHS[name], items, family, channels_last=True, half=half)
    assert relative_difference(found, reference(GRAPHS[name], items)) < (tolerance("fp16") if half else 1e-5)


@needs("torch")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["linear", "cubic", *ROUNDINGS])
def test_random_resizes(mode, transform):
    rng = np.random.default_rng([TRANSFORMS.index(transform), *mode.encode()])
    for trial in range(12):
        shape = (1, 2, *rng.integers(2, 30, 2).tolist())
        options = {"nearest_mode": mode} if mode in ROUNDINGS else {"mode": mode}
        if mode == "cubic":
            options |= {"cubic_coeff_a": float(rng.choice([-0.5, -0.75])), "exclude_outside": int(rng.integers(2))}
        target = {"sizes": np.array([1, 2, *rng.integers(1, 30, 2)])}
        if trial % 2:
            target = {"scales": np.float32([1, 1, *rng.choice([0.5, 0.7, 1.5, 2, 3], 2)])}
        proto = model(
            [resize("x", "y", *target, coordinate_transformation_mode=transform, **options)], target, 19, shape
        )
        assert difference_on_torch(proto, shape, channels_last=trial % 4 < 2) < 1e-4, (shape, target, options)


@needs("torch")
def test_a_scale_that_float32_cannot_hold_gives_the_size_that_runtimes_give():
    proto = model([resize("x", "y", "scales")], {"scales": np.float32([1, 1, 0.7, 0.7])}, shape=(1, 1, 10, 20))
    assert specialise(proto, (1, 1, 10, 20)).shapes["y"] == (1, 1, 7, 14)
    assert difference_on_torch(proto, (1, 1, 10, 20)) == 0


@needs("torch")
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [7, 9, 10])
def test_resizes_from_before_opset_11(opset, mode):
    scales = [1, 1, 0.7 if opset == 10 else 1.5, 2.5]
    only = node("Resize" if opset == 10 else "Upsample", "x scales", "y", mode=mode)
    if opset == 7:
        only = node("Upsample", "x", "y", mode=mode, scales=[float(scale) for scale in scales])
    assert difference_on_torch(model([only], {"scales": np.float32(scales)}, opset)) < 1e-5


@needs("torch")
@pytest.mark.parametrize("antialias", [0, 1])
def test_a_resized_position_embedding_is_computed_at_load(antialias):
    nodes = [resize("table", "fitted", "sizes", mode="cubic", antialias=antialias), node("Add", "x fitted", "y")]
    proto = model(nodes, {"table": random(1, 8, 9, 9), "sizes": np.array(SHAPE)})
    assert not any(isinstance(step, Resample) for step in steps(proto))
    assert difference_on_torch(proto) < 1e-4


@needs("torch")
@pytest.mark.parametrize(
    ("equation", "others"),
    [
        ("bhwc,hkc->bhwk", [(8, 3, 5)]),
        ("bhwc,bhkc->bhwk", [(1, 8, 4, 5)]),
        ("...wc,...ck", [(3, 1, 5, 2)]),
        ("bhwc,bhwc->bh", [(1, 1, 6, 5)]),
        ("bhwc,k->kcb", [(3,)]),
        ("bhwc,ck,kkw->h", [(5, 3), (3, 3, 6)]),
    ],
)
def test_einsum(equation, others):
    from tests.support.torch_graphs import run

    constants, items = {f"w{index}": random(*shape) for index, shape in enumerate(others)}, random(2, *SHAPE)
    proto = model([node("Einsum", " ".join(["x", *constants]), "y", equation=equation)], constants)
    expected = [np.einsum(equation, item, *constants.values()).ravel() for item in items]
    assert relative_difference(run(proto, items, channels_last=True), expected) < 1e-5


def test_an_exported_group_norm_moves_no_data_and_takes_its_activation():
    large = [step for step in steps(GROUP_NORM) if isinstance(step, Map) and step.y.size == np.prod(SHAPE)]
    assert [(step.op, step.activation.kind) for step in large[:3]] == [
        ("add", "none"),
        ("sub", "none"),
        ("mul", "relu"),
    ]


def test_a_transposed_convolution_takes_its_bias_and_activation():
    (conv,) = (step for step in steps(TRANSPOSED) if isinstance(step, Conv))
    assert conv.activation.kind == "relu" and conv.bias.all()


@pytest.mark.parametrize(
    ("nodes", "constants", "message"),
    [
        ([node("Gather", "x at", "y", axis=1)], {"at": np.array([0, 8])}, "Gather_y .Gather: an index is out of range"),
        ([resize("x", "y", "sizes", mode="area")], {"sizes": np.array([1, 8, 2, 2])}, "Resize_y .Resize: mode area"),
        (
            [node("ArgMax", "x", "at", axis=1), node("GatherElements", "x at", "y", axis=1)],
            {},
            "ArgMax_at.*GatherElements_y",
        ),
        ([node("ConvTranspose", "x w", "y")], {}, "ConvTranspose_y .ConvTranspose: needs constant parameters"),
        ([node("Einsum", "x w", "y", equation="abhw,abhw->ab")], {}, "Einsum_y .Einsum: an axis of its result"),
    ],
    ids=["a bad index", "an unknown mode", "computed indices", "computed weights", "a broadcast label"],
)
def test_what_cannot_be_lowered_is_refused_by_name(nodes, constants, message):
    with pytest.raises(UnsupportedModel, match=message):
        steps(model([node("Transpose", "x", "w", perm=[1, 0, 2, 3]), *nodes], constants))
