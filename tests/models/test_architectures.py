"""Whole architectures, from their files through every engine. `make test-slow` runs the large ones."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import architectures, graphs
from tests.support.outputs import judge
from tripod.models.prepare import prepare
from tripod_backends import Limits
from tripod_backends.registry import adapter_class
from tripod_backends.tolerance import tolerance

slow, needs = pytest.mark.slow, pytest.mark.needs
TIMM = ["mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0", "regnety_004", "convnext_tiny"]
TRAINED = ["microsoft/resnet-50", "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"]
CASES = [
    "keras_like",
    "ultralytics_like",
    *(pytest.param(name, marks=[] if name == "shufflenet" else slow) for name in architectures.ZOO),
    *(pytest.param(name, marks=[slow, needs("timm")]) for name in TIMM + TRAINED),
]


def source(name, folder):
    if name in TRAINED:
        return name
    if name in TIMM:
        return architectures.scripted(architectures.timm_network(name), folder / f"{name}.pt")
    proto = architectures.zoo(name) if name in architectures.ZOO else getattr(architectures, name)()
    return graphs.save(folder, name, proto, None)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """The model as Tripod prepared it, nine images, and a judge that knows nine single runs of the original."""
    location = source(request.param, tmp_path_factory.mktemp("model"))
    prepared = asyncio.run(prepare("model", str(location)))
    model = replace(prepared.model, max_batch=9)
    original = location if str(location).endswith(".onnx") else model.onnx_path
    session = onnxruntime.InferenceSession(original, providers=["CPUExecutionProvider"])
    pixels = model.input.sample(9, seed=3)
    expected = np.stack(
        [session.run(None, {model.input.name: each[None]})[0].ravel() for each in model.input.tensor(pixels)]
    )[:, : prepared.metadata.outputs]
    gaps = [np.abs(expected[i] - expected[j]).max() for i in range(9) for j in range(i)]
    assert min(gaps) > 1e-2 * np.abs(expected).max(), "the images must matter, or matching proves nothing"
    yield model, pixels, judge(model, pixels, expected)
    if str(location).endswith(".onnx"):
        location.unlink()


def test_nine_images_run_as_one_real_batch(case):
    model, pixels, difference = case
    assert model.fixed_batch is None
    assert not onnx.load(model.onnx_path).graph.input[0].type.tensor_type.shape.dim[0].dim_value
    assert difference(adapter_class("cpu").open("cpu", Limits()).load(model).run(pixels)) < 1e-3


@needs("openvino")
def test_weights_rounded_to_bf16_keep_the_answers(case, request):
    """Computed in fp32, which every processor has."""
    from tripod_backends.engines.open_vino.bf16 import openvino, round_convolutions

    model, pixels, difference = case
    core = openvino.Core()
    graph = core.read_model(model.onnx_path)
    graph.reshape([-1, *model.input.shape(1)[1:]])
    round_convolutions(core, graph, model, threads=2)
    scores = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})([model.input.tensor(pixels)])[0]
    assert difference(scores.reshape(9, -1), features=False) < tolerance("bf16")
    if request.node.callspec.params["case"] == "mobilenetv2_100":
        reason = "bf16 moves this untrained network's features by 0.12, and by 0.11 with plain rounding"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert difference(scores.reshape(9, -1)) < tolerance("bf16")


@needs("torch")
def test_torch_matches_onnx_runtime(case):
    model, pixels, difference = case
    session = adapter_class("cpu").open("cpu", Limits()).load(replace(model, engine="torch", max_batch=3, torch=None))
    for images in (1, 3):
        assert difference(session.run(pixels[-images:]), np.s_[-images:]) < 1e-3
    session.close()


@needs("opencl")
@pytest.mark.parametrize("family", ["vector", pytest.param("tiled", marks=slow)])
def test_opencl_matches_onnx_runtime(case, family, monkeypatch):
    model, pixels, difference = case
    monkeypatch.setenv("TRIPOD_OPENCL_KERNELS", family)
    monkeypatch.setenv("TRIPOD_OPENCL_TUNE_SECONDS", "0")
    session = adapter_class("opencl").open("opencl", Limits()).load(replace(model, max_batch=8))
    for images in (1, 3, 8):
        assert difference(session.run(pixels[-images:]), np.s_[-images:]) < 1e-3
    session.close()


@slow
@needs("opencl")
def test_opencl_keeps_the_answers_at_fp16(case, monkeypatch):
    model, pixels, difference = case
    monkeypatch.setenv("TRIPOD_OPENCL_TUNE_SECONDS", "0")
    session = adapter_class("opencl").open("opencl", Limits()).load(replace(model, max_batch=3, precision="fp16"))
    assert difference(session.run(pixels[:3]), np.s_[:3]) < tolerance("fp16")
    session.close()


@slow
@needs("opencl")
@pytest.mark.parametrize("work_items", ["64", "8", "1"])
def test_resnet_50_within_small_work_groups(work_items):
    """PoCL reads the limit once, so it takes a process of its own."""
    test = f"{__file__}::test_opencl_matches_onnx_runtime"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "slow", "-k", "microsoft", test]
    done = subprocess.run(
        command, env={**os.environ, "POCL_MAX_WORK_GROUP_SIZE": work_items}, capture_output=True, text=True
    )
    assert "2 passed" in done.stdout, done.stdout[-3000:]
