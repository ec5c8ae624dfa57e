"""What a model must show on a device before it takes traffic."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import graph, node
from tripod.worker.checks import load_checked
from tripod.worker.messages import LoadRequest
from tripod_backends import ImageInput, Limits, Model, UnsupportedModel, host
from tripod_backends.cpu.adapter import CpuAdapter
from tripod_backends.tolerance import relative_difference

IMAGE = ImageInput(name="x", height=8, width=8)


def load(model, **parts):
    load_request = LoadRequest(
        model=model, activation="none", label_offset=0, longest_seconds=60, fp32_if_lacking=False, **parts
    )
    session, loaded = load_checked(CpuAdapter.open("cpu", Limits()), load_request)
    session.close()
    return loaded


def from_means(folder, *nodes):
    """`nodes` make y from each channel's mean. The model claims enough weights to be given every thread."""
    nodes = [node("GlobalAveragePool", "x", "pooled"), node("Flatten", "pooled", "means"), *nodes]
    path = graphs.save(folder, proto=graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 3]}))
    return Model(name="m", input=IMAGE, outputs=3, onnx_path=path, weight_bytes=2 << 20)


@pytest.mark.parametrize("threads", range(1, 10))
def test_images_that_change_each_other_are_caught_however_threads_share_them(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(host, "compute_threads", lambda: threads)
    model = from_means(tmp_path, node("ReduceMean", "means", "mean", axes=[0]), node("Add", "means mean", "y"))
    with pytest.raises(UnsupportedModel, match="--max-batch 1"):
        load(model)
    assert load(replace(model, max_batch=1)).max_batch == 1


def test_a_model_that_answers_at_random_is_refused(tmp_path):
    with pytest.raises(UnsupportedModel, match="differently each time"):
        load(from_means(tmp_path, node("RandomUniformLike", "means", "y", seed=1.0)))


def test_a_model_without_finite_scores_is_refused(tmp_path):
    with pytest.raises(UnsupportedModel, match="no finite scores"):
        load(from_means(tmp_path, node("Neg", "means", "negative"), node("Sqrt", "negative", "y")))


@pytest.fixture
def bf16(monkeypatch):
    """OpenVINO's bf16 kernels also run, slowly, on any processor with AVX-512."""
    if not {"avx512bw", "avx512dq", "avx512vl"} <= set(host.processor_flags()):
        pytest.skip("this processor has no AVX-512")
    monkeypatch.setattr(host, "has_bf16", lambda: True)


@pytest.mark.needs("openvino")
def test_fast_is_bf16_where_there_is_one_and_fp32_says_so(tmp_path, bf16):
    model = graphs.network_model(tmp_path)
    plain, fast = load(model), load(replace(model, precision="fast"))
    assert (plain.precision, plain.notes) == ("fp32", ("--precision fast would run bf16, which is faster here",))
    assert (fast.engine, fast.precision, fast.notes) == ("openvino", "bf16", ())
    assert 1e-5 < relative_difference(fast.sample, plain.sample) < 0.03


@pytest.mark.needs("openvino")
def test_a_model_that_bf16_spoils_is_refused_or_left_at_fp32(tmp_path, bf16):
    # Two outputs that bf16 cannot tell apart, and their difference.
    constants = {"w": np.float32([[1] * 3, [1.001] * 3])[..., None, None], "v": np.float32([[[[-1]], [[1]]]] * 3)}
    nodes = [node("Conv", "x w", "a"), node("Relu", "a", "b"), node("Conv", "b v", "c")]
    nodes += [node("GlobalAveragePool", "c", "d"), node("Flatten", "d", "y")]
    path = graphs.save(tmp_path, proto=graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 3]}, constants))
    model = Model(name="m", input=IMAGE, outputs=3, onnx_path=path)
    with pytest.raises(UnsupportedModel, match="differs from fp32"):
        load(replace(model, precision="bf16"))
    fast = load(replace(model, precision="fast"))
    assert fast.precision == "fp32"
    assert "because m at bf16 differs from fp32" in fast.notes[-1]


@pytest.mark.needs("openvino")
def test_a_precision_that_spoils_only_the_embedding_costs_only_the_embedding(tmp_path, bf16):
    # The scores are the pixels' means. The features are the difference of two values that bf16 cannot tell apart.
    constants = {"w": np.float32([[1] * 3, [1.001] * 3])[..., None, None], "v": np.float32([[[[-1e4]], [[1e4]]]] * 3)}
    nodes = [
        node("Conv", "x w", "a"),
        node("Relu", "a", "b"),
        node("Conv", "b v", "c"),
        node("Concat", "x c", "e", axis=1),
    ]
    nodes += [node("GlobalAveragePool", "e", "d"), node("Flatten", "d", "y")]
    path = graphs.save(tmp_path, proto=graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 6]}, constants))
    model, parts = (
        Model(name="m", input=IMAGE, outputs=6, onnx_path=path),
        {"scores": 3, "features": 3, "embedding": (3, 6)},
    )
    named = load(replace(model, precision="bf16"), **parts)
    again = load(replace(model, precision="bf16"), **parts, known=named)
    for loaded in (named, again):
        assert (loaded.precision, loaded.embeds) == ("bf16", False)
        assert "gives no embedding, because bf16 spoils it" in loaded.notes[-1]
    fast = load(replace(model, precision="fast"), **parts)
    assert (fast.precision, fast.embeds) == ("fp32", True)
    assert fast.difference(named.sample) < named.tolerance and named.difference(fast.sample) < named.tolerance
