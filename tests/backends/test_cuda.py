"""How batches run on a faked card, and how its faults are met."""

import io
import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.support import graphs
from tests.support.plugins import fake_cuda
from tripod_backends import DeviceLost, InferenceFailed, Limits, OutOfMemory, Unavailable, UnsupportedModel
from tripod_backends.cuda import advice
from tripod_backends.cuda.adapter import CudaAdapter
from tripod_backends.load_state import RestartRequired
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("torch")
on_each_engine = pytest.mark.parametrize("engine", ["torch", "onnxruntime"])


@pytest.fixture
def adapter(fake_gpu):
    return CudaAdapter.open("cuda", Limits())


def is_right(scores, model, pixels, allowed=1e-3):
    return relative_difference(scores, graphs.network_scores(model.input.tensor(pixels))) <= allowed


def own_module(monkeypatch, folder, forward):
    """A torch model whose `forward` gets the plain network and the images."""
    import torch

    from tests.support import torch_network

    class Changed(torch_network.Network):
        def forward(self, x):
            return forward(super().forward, x)

    model = torch_network.model(folder)
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: Changed())
    return model


@on_each_engine
@pytest.mark.parametrize("wait", ["Stream.wait_stream", "Event.synchronize"])
def test_the_fake_card_shows_a_missing_wait(adapter, tmp_path, monkeypatch, engine, wait):
    model = graphs.network_model(tmp_path, engine=engine, max_batch=2)
    session, pixels = adapter.load(model), model.input.sample(2, seed=7)
    monkeypatch.setattr(f"tests.support.plugins.fake_streams.{wait}", lambda *_: None)
    assert not is_right(session.run(pixels), model, pixels)


@on_each_engine
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_start_leaves_the_work_queued_and_one_image_runs_as_one(fake_gpu, adapter, tmp_path, engine, as_tensor):
    model = graphs.network_model(tmp_path, engine=engine)
    session, pixels = adapter.load(model), model.input.sample(1, seed=7)
    seconds, replays = fake_gpu.seconds, fake_gpu.replays
    collect = session.start(model.input.tensor(pixels) if as_tensor else pixels)
    assert fake_gpu.seconds == seconds
    assert is_right(collect(), model, pixels)
    assert fake_gpu.replays == replays + 1 if engine == "torch" else fake_gpu.provider_runs[-1] == 1


@on_each_engine
def test_a_batch_that_fails_gives_no_other_its_slot(adapter, tmp_path, monkeypatch, engine):
    model = graphs.network_model(tmp_path, engine=engine, max_batch=2)
    session = adapter.load(model)
    first, second, third = (model.input.sample(2, seed) for seed in (5, 6, 7))
    for _ in range(3):
        collect_first = session.start(first)
        with monkeypatch.context() as patch, pytest.raises(InferenceFailed):
            patch.setattr("tests.support.plugins.fake_streams.Stream.wait_stream", None)
            session.start(second)
        collect_third = session.start(third)
        with pytest.raises(InferenceFailed, match="in flight"):
            session.start(second)
        assert is_right(collect_third(), model, third)
        assert is_right(collect_first(), model, first)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_batch_gathered_into_the_sessions_buffer_is_uploaded_from_there(adapter, tmp_path, as_tensor):
    model = graphs.network_model(tmp_path, engine="torch", max_batch=3)
    session, (first, second, third) = adapter.load(model), (model.input.sample(2, seed) for seed in (5, 6, 7))
    form = model.input.tensor if as_tensor else np.asarray
    collect_first = session.start(first)
    buffer = session.input_buffer(form(second).shape, form(second).dtype.type)
    buffer[:] = form(second)
    assert is_right(collect_first(), model, first)  # This frees the other slot, which `start` must pass over.
    collect = session.start(buffer)
    assert not np.shares_memory(buffer, session.input_buffer(buffer.shape, buffer.dtype.type))
    # The fake card uploads only when it is waited for, so it sees this write unless `start` took a copy.
    buffer[:] = form(third)
    assert is_right(collect(), model, third)


def test_a_buffer_that_no_slot_can_give_leads_to_the_usual_error(adapter, tmp_path):
    model = graphs.network_model(tmp_path, engine="torch", max_batch=1)
    session, pixels = adapter.load(model), model.input.sample(1)
    with pytest.raises(InferenceFailed, match="takes 1 to 1"):
        session.start(session.input_buffer(model.input.shape(2), np.float32))
    started = [session.start(pixels) for _ in range(session.in_flight)]
    buffer = session.input_buffer(pixels.shape, np.uint8)
    buffer[:] = 0
    with pytest.raises(InferenceFailed, match="in flight"):
        session.start(buffer)
    assert all(is_right(collect(), model, pixels) for collect in started)


@pytest.mark.needs("torchcodec")
def test_jpegs_are_decoded_without_waiting_for_the_batch_before(fake_gpu, adapter, tmp_path):
    from PIL import Image

    from tests.support.pictures import encoded
    from tripod_backends.jpegs import Jpeg, JpegGeometry

    model = graphs.network_model(tmp_path, engine="torch", max_batch=2)
    session, size, first = adapter.load(model), (model.input.height, model.input.width), model.input.sample(2)
    geometry = JpegGeometry(stored=size, orientation=1, scaled=size, corner=(0, 0), interpolation="bicubic")
    files = [encoded(Image.fromarray(each), "JPEG") for each in model.input.sample(2, seed=7)]
    second = np.stack([Image.open(io.BytesIO(data)) for data in files])
    operations, fake_gpu.cost = [], lambda name, _: operations.append(name) or 0
    collect_first = session.start(first)
    places, batch = session.jpeg_decoder.decode([Jpeg(data, geometry) for data in files])
    assert places == [0, 1] and "embedding_bag" in operations and "conv2d" not in operations
    collect_second = session.start(batch)
    assert is_right(collect_first(), model, first) and is_right(collect_second(), model, second)
    assert "conv2d" in operations


def test_no_earlier_batch_fills_a_short_one(adapter, tmp_path, monkeypatch):
    model = own_module(monkeypatch, tmp_path, lambda plain, x: plain(x + 0 * x.sum()))
    session, pixels = adapter.load(model), model.input.sample(3)
    session.run(np.full(model.input.shape(4), np.nan, np.float32))
    assert is_right(session.run(pixels), model, pixels)


@on_each_engine
def test_a_wired_in_batch_is_streamed_too(adapter, tmp_path, engine):
    path = graphs.save(tmp_path, proto=graphs.quadrants(batch=3))
    image = replace(graphs.network_model(tmp_path).input, name="gpu_0/data_0", height=16, width=16)
    model = graphs.network_model(tmp_path, engine=engine, fixed_batch=3, onnx_path=path, max_batch=4)
    session = adapter.load(replace(model, input=image, outputs=12))
    for pixels in (image.sample(count, seed=count) for count in (4, 1, 3)):
        means = image.tensor(pixels).reshape(-1, 3, 2, 8, 2, 8).mean(axis=(3, 5)).reshape(-1, 12)
        assert relative_difference(session.run(pixels), means) < 1e-5
    assert (session.max_batch, session.in_flight, session.notes) == (4, 2, [])


def test_a_model_that_waits_for_the_card_is_found_without_a_failed_capture(fake_gpu, adapter, tmp_path, monkeypatch):
    model = own_module(monkeypatch, tmp_path, lambda plain, x: plain(x) * (1 if bool(x.sum() > -1e30) else 2))
    session, pixels = adapter.load(model), model.input.sample(3)
    assert "without CUDA graphs, because it waits for the card" in session.notes[0]
    assert (fake_gpu.failed_captures, fake_gpu.sync_mode) == (0, 0)
    assert is_right(session.run(pixels), model, pixels)


def test_a_capture_that_fails_all_the_same_asks_for_a_new_worker_without_graphs(fake_gpu, adapter, tmp_path):
    model = graphs.network_model(tmp_path, engine="torch")
    (tmp_path / "no-capture").touch()
    with pytest.raises(RestartRequired) as asked:
        adapter.load(model)
    session = CudaAdapter.open("cuda", Limits()).load(replace(model, memo=asked.value.memo))
    assert "without CUDA graphs, because torch failed capturing" in session.notes[0]
    assert fake_gpu.failed_captures == 1


def test_a_capture_that_lacks_memory_costs_no_worker(fake_gpu, adapter, tmp_path, monkeypatch):
    import torch

    def forward(plain, x):
        if fake_gpu.capture:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return plain(x)

    assert "ran out of memory capturing" in adapter.load(own_module(monkeypatch, tmp_path, forward)).notes[0]


def test_closing_one_models_graphs_frees_nothing_that_anothers_use(adapter, tmp_path):
    model = graphs.network_model(tmp_path, engine="torch", max_batch=1)
    first, second, third = (adapter.load(model) for _ in range(3))
    second.close()
    for session in (first, third):
        assert session.notes == []
        assert is_right(session.run(model.input.sample(1)), model, model.input.sample(1))


def test_testing_the_card_waits_for_another_models_capture(fake_gpu, adapter, tmp_path):
    model, errors = graphs.network_model(tmp_path, engine="torch", max_batch=1), []
    session = adapter.load(model)

    def fail():
        try:
            session.run(model.input.sample(2))
        except Exception as error:
            errors.append(type(error))

    def on_capture():
        errors.append(fake_gpu.capture.error_mode)
        other.start()
        other.join(0.5)

    other, fake_gpu.on_capture = threading.Thread(target=fail), on_capture
    adapter.load(model)
    other.join()
    assert errors == ["thread_local", InferenceFailed]


@pytest.mark.parametrize(("fault", "error"), [("sticky", DeviceLost), ("provider", DeviceLost), ("oom", OutOfMemory)])
def test_faults_are_told_apart(adapter, tmp_path, fault, error):
    model = graphs.network_model(tmp_path, engine="onnxruntime")
    session = adapter.load(model)
    (tmp_path / fault).touch()
    with pytest.raises(error):
        session.run(model.input.sample(1))


@pytest.mark.parametrize(
    "text",
    [
        "The following operation failed in the TorchScript interpreter.\nRuntimeError: CUDA out of memory. Tried to",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_running_out_of_memory_halves_the_batch_however_it_is_worded(adapter, tmp_path, monkeypatch, text):
    from tripod_backends.engines import ort

    def forward(plain, x):
        if len(x) > 2:
            raise RuntimeError(text)
        return plain(x)

    session = adapter.load(own_module(monkeypatch, tmp_path, forward))
    assert session.max_batch == 2
    assert "max_batch is 2 and not 8, for want of memory" in session.notes[0]
    with pytest.raises(OutOfMemory), ort.translated("running", InferenceFailed):
        raise RuntimeError(text)


def test_the_budget_is_a_share_of_free_memory_and_both_runtimes_are_capped_within_it(fake_gpu, adapter, tmp_path):
    import torch

    memory = adapter.memory()
    assert (memory.limit_bytes, memory.used_bytes) == (int(0.8 * fake_cuda.FREE_BYTES), fake_cuda.CONTEXT_BYTES)
    adapter.load(graphs.network_model(tmp_path, engine="onnxruntime"))
    arenas = [int(options["gpu_mem_limit"]) for options in fake_gpu.provider_options]
    assert len(arenas) == 2
    caps = fake_gpu.fractions[-1] * fake_cuda.TOTAL_BYTES + sum(arenas) + fake_cuda.CONTEXT_BYTES
    assert caps == pytest.approx(memory.limit_bytes, abs=2)
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("limit_mib", "max_batch", "notes"),
    [
        (8000, 16, []),
        (1500, 16, ["runs every batch as 16"]),
        (1000, 8, ["runs every batch as 8", "max_batch is 8 and"]),
    ],
)
def test_an_arena_grows_before_the_batch_shrinks(fake_gpu, tmp_path, limit_mib, max_batch, notes):
    fake_gpu.arena_needed = lambda images: images * 60 << 20
    adapter = CudaAdapter.open("cuda", Limits(memory_bytes=limit_mib << 20))
    session = adapter.load(graphs.network_model(tmp_path, engine="onnxruntime", max_batch=16))
    assert session.max_batch == max_batch
    assert [note[: len(start)] for note, start in zip(session.notes, notes, strict=True)] == notes
    assert (max_batch * 60 << 20) < adapter.memory().used_bytes <= limit_mib << 20


@pytest.mark.parametrize(("precision", "tf32", "layouts"), [("fp32", "0", {"0"}), ("fp16", "1", {"0", "1"})])
def test_onnx_runtime_gets_tensor_cores_only_below_fp32(fake_gpu, adapter, tmp_path, precision, tf32, layouts):
    session = adapter.load(graphs.network_model(tmp_path, engine="onnxruntime", precision=precision))
    for candidate in session.candidates:
        adapter.load(candidate.model)
    assert {options["use_tf32"] for options in fake_gpu.provider_options} == {tf32}
    assert {options["prefer_nhwc"] for options in fake_gpu.provider_options} == layouts


@pytest.mark.parametrize(
    ("fault", "torch_cuda", "runtime_cuda", "error", "mention"),
    [
        ("no-cudnn", 13, "13.0", Unavailable, r"onnxruntime-gpu\[cuda,cudnn\]"),
        ("no-cudnn", 12, "13.0", Unavailable, r"for CUDA 12; run: pip install 'onnxruntime-gpu<1\.27'"),
        ("no-cudnn", 13, "12.8", Unavailable, r"for CUDA 13; run: pip install 'onnxruntime-gpu>=1\.28'"),
        ("on-cpu", 13, "13.0", UnsupportedModel, "Conv"),
    ],
)
def test_onnx_runtime_may_not_move_to_the_cpu(
    adapter, tmp_path, monkeypatch, fault, torch_cuda, runtime_cuda, error, mention
):
    build = advice.TorchBuild(version="2.10", cuda=(torch_cuda, 0))
    monkeypatch.setattr("tripod_backends.cuda.ort_bound.installed_torch", lambda: build)
    monkeypatch.setattr("onnxruntime.cuda_version", runtime_cuda, raising=False)
    (tmp_path / fault).touch()
    with pytest.raises(error, match=mention):
        adapter.load(graphs.network_model(tmp_path, engine="onnxruntime"))
    assert adapter.memory().used_bytes == fake_cuda.CONTEXT_BYTES


@pytest.mark.parametrize("kind", ["module", "graph", "module left on the host"])
def test_everything_that_meets_the_batch_is_on_the_card(tmp_path, kind):
    import torch
    from torch._subclasses import FakeTensorMode

    from tests.support.torch_network import Network
    from tripod_backends.engines.pytorch import Pipeline, graph_pipeline
    from tripod_backends.engines.torch_graph.module import program_for

    if torch.version.cuda is None:
        pytest.skip("this torch was built without CUDA")
    module, model, device = Network(), graphs.network_model(tmp_path), torch.device("cuda", 0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        if kind == "graph":
            pipeline = graph_pipeline(replace(model, precision="fp16"), program_for(model), device)
        else:
            pipeline = Pipeline(module.to(device) if kind == "module" else module, model, device, fixed_batch=None)
        tensor = pipeline.new_input(2)
        pipeline.fill(tensor, torch.zeros(model.input.pixel_shape(2), dtype=torch.uint8, device=device))
        if "host" in kind:
            with pytest.raises(RuntimeError, match=r"(?i)device"):
                pipeline.forward(tensor)
        else:
            assert pipeline.forward(tensor).device == device


def test_everything_that_resizes_a_batch_is_on_the_card():
    import torch
    from torch._subclasses import FakeTensorMode

    from tripod_backends.engines.torch_resize import resized
    from tripod_backends.jpegs import JpegGeometry

    if torch.version.cuda is None:
        pytest.skip("this torch was built without CUDA")
    device, sizes = torch.device("cuda", 0), [(40, 50), (90, 70)]
    common = {"orientation": 6, "scaled": (20, 20), "corner": (2, 2), "interpolation": "bicubic"}
    with FakeTensorMode(allow_non_fake_inputs=True):  # It also refuses to read a value back from the card.
        images = [torch.zeros(3, *size, dtype=torch.uint8, device=device) for size in sizes]
        crops = resized(images, [JpegGeometry(stored=size, **common) for size in sizes], 16, 16)
    assert (crops.device, crops.shape, crops.dtype) == (device, (2, 16, 16, 3), torch.uint8)
