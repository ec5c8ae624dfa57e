"""What a model must show on a device before it takes traffic."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import graph, node
from tripod.serving.checks import load_checked
from tripod.serving.messages import Order
from tripod_backends import ImageInput, Limits, Model, UnsupportedModel, host
from tripod_backends.cpu.adapter import CpuAdapter


def load(model):
    order = Order(model=model, activation="none", label_offset=0, longest_seconds=60, fp32_if_lacking=False)
    session, loaded = load_checked(CpuAdapter.open("cpu", Limits()), order)
    session.close()
    return loaded


def from_means(folder, *nodes):
    """`nodes` make y from each channel's mean. The model claims enough weights to be given every thread."""
    nodes = [node("GlobalAveragePool", "x", "pooled"), node("Flatten", "pooled", "means"), *nodes]
    path = graphs.save(folder, proto=graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 3]}))
    image = ImageInput(name="x", height=8, width=8)
    return Model(name="m", input=image, outputs=3, onnx_path=path, weight_bytes=2 << 20)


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
