"""What every adapter promises. To run it on another, set CONTRACT_DEVICES to its selectors, separated by commas."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support import graphs
from tripod_backends import InferenceFailed, Limits, OutOfMemory, Unavailable, UnsupportedModel
from tripod_backends.registry import adapter_class
from tripod_backends.tolerance import relative_difference, tolerance

needs, gpu = pytest.mark.needs, pytest.mark.gpu
BUILT_IN = {"cpu": "CpuAdapter", "cuda": "CudaAdapter", "opencl": "OpenClAdapter"}
CASES = [
    pytest.param("cpu onnx"),
    *(pytest.param(f"cpu {source}", marks=needs("torch")) for source in ("torchscript", "onnx torch")),
    *(pytest.param(f"opencl onnx {family}", marks=needs("opencl")) for family in ("vector", "tiled")),
    *(
        pytest.param(f"cuda {source} fake", marks=needs("torch"))
        for source in ("onnx torch", "onnx onnxruntime", "torchscript", "export")
    ),
    *(pytest.param(f"cuda {source}", marks=gpu) for source in ("onnx", "onnx torch", "torchscript", "export")),
    pytest.param("cuda onnx onnxruntime", marks=[gpu, needs("onnxruntime-cuda")]),
    *(pytest.param(f"opencl onnx {family} card", marks=[gpu, needs("opencl-gpu")]) for family in ("vector", "tiled")),
    *(f"{selector} onnx" for selector in os.environ.get("CONTRACT_DEVICES", "").split(",") if selector),
]


@pytest.fixture(params=CASES)
def case(request, monkeypatch, tmp_path):
    selector, source, *more = request.param.split()
    backend = selector.partition(":")[0]
    if "fake" in more:
        request.getfixturevalue("fake_gpu")
    elif (chosen := os.environ.get("GPU_DEVICE", "")).startswith(f"{selector}:"):
        selector = chosen
        if backend == "cuda":
            import_module("torch")  # Else the adapter takes this for a worker, and hides the other cards.
    if backend == "opencl":
        monkeypatch.setenv("TRIPOD_OPENCL_KERNELS", more[0] if more else "auto")
        monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path / "cache"))  # A GPU is tuned as a model loads.
    # Built-in adapters are imported by name, so that the suite also runs from a checkout that is not installed.
    kind = (
        getattr(import_module(f"tripod_backends.{backend}.adapter"), BUILT_IN[backend])
        if backend in BUILT_IN
        else adapter_class(backend)
    )
    return kind, selector, source, next((each for each in more if each in ("torch", "onnxruntime")), "auto")


@pytest.fixture
def model(case, tmp_path):
    if case[2] == "onnx":
        return graphs.network_model(tmp_path, engine=case[3])
    return import_module("tests.support.torch_network").model(tmp_path, case[2])


@pytest.fixture
def adapter(case):
    opened = case[0].open(case[1], Limits())
    yield opened
    opened.close()


@pytest.fixture
def session(adapter, model):
    loaded = adapter.load(model)
    yield loaded
    loaded.close()


def assert_right(scores, model, pixels, allowed=1e-3):
    assert scores.dtype == np.float32
    assert relative_difference(scores, graphs.network_scores(model.input.tensor(pixels))) <= allowed


def test_it_opens_what_it_lists_and_nothing_else(case, adapter):
    assert adapter.device.id in [device.id for device in case[0].devices()]
    assert "fp32" in adapter.precisions()
    with pytest.raises(Unavailable):
        case[0].open(f"{adapter.device.backend}:99", Limits())


def test_every_batch_size_is_right_as_pixels_and_as_a_tensor(session, model):
    assert 1 <= session.max_batch <= model.max_batch
    assert model.engine in ("auto", session.engine)
    for images in range(session.max_batch, 0, -1):
        pixels = model.input.sample(images, seed=images)
        assert_right(session.run(pixels), model, pixels)
        assert_right(session.run(model.input.tensor(pixels)), model, pixels)


def test_batches_in_flight_keep_their_own_scores(session, model):
    batches = [model.input.sample(2, seed) for seed in range(6)]
    with ThreadPoolExecutor(1) as collector:
        futures = []
        for batch in batches:
            if len(futures) >= session.in_flight:
                futures[-session.in_flight].result()
            futures.append(collector.submit(session.start(batch)))
    for future, batch in zip(futures, batches, strict=True):
        assert_right(future.result(), model, batch)


def test_a_bad_batch_fails_and_harms_no_other(session, model):
    for batch in (model.input.sample(session.max_batch + 1), np.zeros((1, 5, 5, 3), np.uint8)):
        with pytest.raises(InferenceFailed):
            session.run(batch)
    assert_right(session.run(model.input.sample(1)), model, model.input.sample(1))


def test_a_model_loads_while_another_answers_and_gives_its_memory_back(adapter, session, model):
    before = adapter.memory().used_bytes
    with ThreadPoolExecutor(1) as lane:
        loading = lane.submit(adapter.load, model)
        while not loading.done():
            assert_right(session.run(model.input.sample(1)), model, model.input.sample(1))
        assert before < adapter.memory().used_bytes <= adapter.memory().limit_bytes
        lane.submit(loading.result().close).result()
    assert adapter.memory().used_bytes == before


def test_an_impossible_limit_is_refused_with_the_numbers(case, model):
    with pytest.raises(OutOfMemory, match=r"needs .* \(1000 bytes\) is left"):
        case[0].open(case[1], Limits(memory_bytes=1000)).load(model)


def test_a_damaged_model_is_refused_and_costs_nothing(adapter, model):
    before = adapter.memory().used_bytes
    (model.onnx_path or model.torch.path).write_bytes(b"not a model")
    with pytest.raises(UnsupportedModel):
        adapter.load(model)
    assert adapter.memory().used_bytes == before


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_precision_is_real_or_refused(adapter, model, precision):
    try:
        session = adapter.load(replace(model, precision=precision))
    except UnsupportedModel as error:
        lacks_extra = "[openvino]" in str(error) and not find_spec("openvino")
        assert precision != adapter.precisions()[0] or lacks_extra
        return
    assert precision in adapter.precisions()
    assert session.precision == precision
    pixels = model.input.sample(3)
    assert_right(session.run(pixels), model, pixels, tolerance(precision))
    session.close()
