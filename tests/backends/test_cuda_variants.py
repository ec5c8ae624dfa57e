"""How a card chooses a model's engine and batch size. The fake card's clock counts what a test says work costs."""

import warnings
from dataclasses import replace

import pytest

from tests.support import graphs
from tests.support.plugins import fake_cuda
from tripod.worker import process
from tripod.worker.autotuning import rounds
from tripod.worker.messages import LoadRequest
from tripod_backends import Limits, TorchSource, UnsupportedModel
from tripod_backends.cuda import sizing
from tripod_backends.cuda.adapter import CudaAdapter
from tripod_backends.load_state import LoadState, RestartRequired
from tripod_backends.tolerance import relative_difference, tolerance

pytestmark = pytest.mark.needs("torch")


@pytest.fixture
def adapter(fake_gpu):
    """On torch the test network's two convolutions take a millisecond each, and nothing else takes time."""
    fake_gpu.cost = lambda operation, result: 0.001 * (operation == "conv2d")
    return CudaAdapter.open("cuda", Limits())


@pytest.fixture
def start(adapter, tmp_path, monkeypatch):
    """Gives a new worker that holds the test network, and the network as it was first loaded."""
    monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(process, "move_driver_caches", lambda: None)
    monkeypatch.setattr(rounds, "_seconds_of_other_programs", lambda server: 0)
    monkeypatch.setattr(rounds, "_TURN_SECONDS", 1e-9)
    model = graphs.network_model(tmp_path)
    load_request = LoadRequest(
        model=model, activation="none", label_offset=0, longest_seconds=60, fp32_if_lacking=False
    )

    def started(**changes):
        worker = process.Worker()
        worker.open(adapter.device, Limits())
        return worker, worker.load("m", replace(load_request, autotune="manual", **changes))

    return started


@pytest.mark.parametrize(
    ("seconds", "engine", "note"),
    [
        (0.004, "torch", "ONNX Runtime ran 0.50 times as fast as torch with the ONNX graph"),
        (0.001, "onnxruntime", "ONNX Runtime ran 2.00 times as fast as torch with the ONNX graph"),
    ],
)
def test_the_faster_engine_wins_and_the_next_start_goes_straight_to_it(fake_gpu, start, seconds, engine, note):
    fake_gpu.provider_cost = lambda images: seconds
    worker, first = start()
    settled = worker.settle("m")
    assert (first.engine, settled.engine) == ("torch", engine)
    assert note in settled.notes
    worker.unload("m")
    assert worker.status().memory.used_bytes == fake_cuda.CONTEXT_BYTES
    fake_gpu.provider_cost = lambda images: 0.005 - seconds
    worker, again = start()
    assert (again.engine, again.tuning.notes) == (engine, settled.tuning.notes)
    assert worker.settle("m") is again


def test_a_first_engine_that_is_wrong_is_passed_over(fake_gpu, adapter, tmp_path, monkeypatch):
    import torch

    fake_gpu.provider_cost = lambda images: 1
    monkeypatch.setattr(torch.Tensor, "relu_", lambda self: self)
    session = adapter.load(graphs.network_model(tmp_path))
    assert session.engine == "onnxruntime"
    assert "not on torch with the ONNX graph, because its scores at fp32 differ from the cpu's" in session.notes[0]


def test_onnx_files_need_no_cuda_provider(start, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    loaded = start()[0].settle("m")
    assert loaded.engine == "torch"
    assert "not on ONNX Runtime, because this onnxruntime has no CUDAExecutionProvider" in "".join(loaded.notes)


def test_when_no_engine_can_each_says_why(adapter, tmp_path):
    model, proto = graphs.network_model(tmp_path), graphs.network()
    proto.graph.node[-1].output[0] = "flat"
    proto.graph.node.append(graphs.node("Hardmax", "flat", "y"))
    graphs.save(tmp_path, "network", proto, None)
    assert adapter.load(model).engine == "onnxruntime"
    (tmp_path / "no-cudnn").touch()
    with pytest.raises(UnsupportedModel, match=r"Hardmax_y.*cuDNN"):
        adapter.load(model)
    with pytest.raises(UnsupportedModel, match="cuda has no engine openvino"):
        adapter.load(replace(model, engine="openvino"))


def test_a_challenger_that_kills_the_context_is_left_out_by_the_next_worker(fake_gpu, start, tmp_path):
    (tmp_path / "provider").touch()
    worker, _ = start()
    worker.settle("m")
    assert "trying ONNX Runtime spoilt it" in worker.notice().reason
    fake_gpu.dead = False
    (tmp_path / "provider").touch()
    loaded = start()[0].settle("m")
    assert (loaded.engine, fake_gpu.dead) == ("torch", False)
    assert "CUDNN_STATUS_EXECUTION_FAILED" in loaded.tuning.results.barred["ONNX Runtime"]


def test_a_first_engine_that_kills_the_context_is_left_out_by_the_next_worker(fake_gpu, adapter, tmp_path):
    model = graphs.network_model(tmp_path)
    (tmp_path / "sticky").touch()
    with pytest.raises(RestartRequired, match="without torch with the ONNX graph") as asked:
        adapter.load(model)
    fake_gpu.dead = False
    session = CudaAdapter.open("cuda", Limits()).load(replace(model, memo=asked.value.memo))
    assert session.variant.name != "torch with the ONNX graph"
    assert "an illegal memory access" in session.notes[0]


@pytest.mark.parametrize("kind", ["frozen", "casting"])
def test_a_module_that_cannot_be_halved_runs_fp16_from_its_onnx_form(adapter, tmp_path, kind):
    import torch

    from tests.support import torch_network

    class Casting(torch_network.Network):
        def forward(self, x):
            return super().forward(x.to(torch.float32))

    if kind == "casting":
        source = torch_network.model(tmp_path, "export", Casting()).torch
    else:
        source = TorchSource(format="torchscript", path=tmp_path / "frozen.pt")
        with warnings.catch_warnings(action="ignore"):
            torch.jit.freeze(torch.jit.trace(torch_network.Network().eval(), torch.zeros(2, 3, 32, 32))).save(
                source.path
            )
    model = graphs.network_model(tmp_path, torch=source, engine="torch", precision="fp16")
    session, pixels = adapter.load(model), model.input.sample(3)
    with pytest.raises(UnsupportedModel):
        adapter.load(replace(model, variant="torch with the model's own module"))
    difference = relative_difference(session.run(pixels), graphs.network_scores(model.input.tensor(pixels)))
    assert 1e-5 < difference < tolerance("fp16")


@pytest.mark.parametrize(
    ("full_at", "limit_mib", "batch"), [(1, 8000, 8), (32, 8000, 32), (512, 8000, 128), (512, 560, 32)]
)
def test_the_default_batch_follows_the_gain_and_the_memory(fake_gpu, tmp_path, full_at, limit_mib, batch):
    fake_gpu.cost = lambda operation, result: 1e-5 * max(full_at, len(result)) * (operation == "conv2d")
    model = graphs.network_model(tmp_path, engine="torch", max_batch=128, memo=LoadState(auto_batch=True))
    adapter = CudaAdapter.open("cuda", Limits(memory_bytes=limit_mib << 20))
    session = adapter.load(model)
    assert (session.max_batch, len(session.notes)) == (batch, 1)
    assert adapter.load(replace(model, memo=session.memo)).max_batch == batch


def test_a_named_batch_is_kept_and_fitting_at_one_image_decides_nothing(fake_gpu, adapter, tmp_path):
    fake_gpu.cost = lambda operation, result: 1e-5 * len(result)
    assert adapter.load(graphs.network_model(tmp_path, engine="torch", max_batch=40)).max_batch == 40
    unsized = LoadState(auto_batch=True)
    assert adapter.load(graphs.network_model(tmp_path, max_batch=1, memo=unsized)).memo == unsized


@pytest.mark.parametrize(
    ("milliseconds", "ceiling", "following"),
    [
        ({8: 1}, 128, 16),
        ({8: 1}, 15, None),
        ({8: 1, 16: 1}, 128, 32),
        ({8: 1, 16: 1, 32: 0.97}, 128, None),
        ({8: 1, 16: 1, 32: 0.8}, 128, 64),
        ({8: 20}, 128, None),
    ],
)
def test_doubling_ends_without_gain_or_room_or_with_slow_batches(milliseconds, ceiling, following):
    assert sizing.next_batch({images: each / 1000 for images, each in milliseconds.items()}, ceiling) == following
