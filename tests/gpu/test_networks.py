"""Whole networks on a real device, in every way that it can run them. GPU_DEVICE names the device; cuda if unset."""

import os
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from kit import networks
from kit.checks import Run
from tests.support.outputs import judge
from tripod_backends import Limits
from tripod_backends.registry import adapter_class
from tripod_backends.selection import backend_of
from tripod_backends.tolerance import relative_difference, tolerance

pytestmark = [pytest.mark.gpu, pytest.mark.needs("torch", "torchvision", "timm")]

DEVICE = os.environ.get("GPU_DEVICE", "cuda")
BACKEND = backend_of(DEVICE)
WAYS = {
    "graph": {"engine": "torch", "torch": None},
    "module": {"engine": "torch", "onnx_path": None},
    "onnxruntime": {"engine": "onnxruntime"},
}
CASES = [
    pytest.param(
        name, way, precision, marks=[pytest.mark.needs("onnxruntime-cuda")] * (f"{BACKEND} {way}" == "cuda onnxruntime")
    )
    for name, file in networks.FILES.items()
    for way in (WAYS if BACKEND in ("cuda", "cpu") else ["graph"])
    for precision in ("fp32", "fp16", "bf16")
    if (way, precision) != ("onnxruntime", "bf16") and not (way == "module" and file.endswith(".onnx"))
]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIPOD_CACHE_DIR", str(tmp_path_factory.mktemp("tuning")))  # OpenCL tunes as a model loads.
        opened = adapter_class(BACKEND).open(DEVICE, Limits())
        yield opened
    opened.close()


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Gives a model as Tripod imports it, eight images, and the scores of the original on the CPU."""
    import torch

    run = Run.current() if "KIT_RUN" in os.environ else None
    folder, quick = (run.work, run.quick) if run else (tmp_path_factory.mktemp("networks"), False)

    @cache
    def made(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRIPOD_CACHE_DIR", str(folder / "cache"))
            model = networks.model(name, folder, quick)
        pixels = model.input.sample(8, seed=3)
        with torch.inference_mode():
            expected = networks.module(name, quick)(torch.from_numpy(model.input.tensor(pixels))).numpy()
        assert model.onnx_path, "it could not be exported to ONNX"
        assert relative_difference(expected[1:], expected[:-1]) > tolerance("bf16"), "the images must matter"
        return model, pixels, expected

    return made


@pytest.mark.parametrize(("name", "way", "precision"), CASES)
def test_scores_are_the_originals(adapter, network, record_property, name, way, precision):
    if precision not in adapter.precisions():
        pytest.skip(f"{adapter.device.id} has no {precision}")
    model, pixels, expected = network(name)
    if way == "module" and not model.torch.features:
        model = replace(model, outputs=expected.shape[1])
    difference, before_bytes = judge(model, pixels, expected), adapter.memory().used_bytes
    with closing(adapter.load(replace(model, precision=precision, max_batch=8, **WAYS[way]))) as session:
        found = [(session.run(pixels[-images:]), np.s_[-images:]) for images in (1, 3, 8)]
        found.append((session.run(model.input.tensor(pixels[:2])), np.s_[:2]))
        started = [(session.start(pixels[at::2]), np.s_[at::2]) for at in range(min(2, session.in_flight))]
        found += [(collect(), rows) for collect, rows in started]
    worst = max(difference(*pair) for pair in found)
    record_property("found", "; ".join([f"differs by {worst:.2g}", *session.notes]))
    assert worst <= tolerance(precision)
    assert adapter.memory().used_bytes == before_bytes
    if way == "graph":
        assert "without CUDA graphs" not in " ".join(session.notes)
