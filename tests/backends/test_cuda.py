"""The CUDA adapter's decisions, on a faked card."""

from dataclasses import replace

import pytest

from tests.support import graphs
from tests.support.plugins import fake_cuda
from tripod_backends import DeviceLost, Limits, OutOfMemory, Unavailable, UnsupportedModel
from tripod_backends.cuda import advice
from tripod_backends.cuda.adapter import CudaAdapter
from tripod_backends.cuda.cards import Card, masked

CARD = Card(uuid="GPU-a", name="Card", pci_address="0", capability=(8, 6), driver="580.1", total_bytes=1, free_bytes=1)
CUDA_13 = advice.TorchBuild(version="2.14", cuda=(13, 0))
with_torch = pytest.mark.needs("torch")


@pytest.mark.parametrize(
    ("changes", "torch", "mention"),
    [
        ({}, None, "pip install 'tripod-server[cuda]'"),
        ({}, advice.TorchBuild(version="2.13+cpu", cuda=None), "built without CUDA"),
        ({"driver": "550.1"}, CUDA_13, "'torch<2.11'"),
        ({"capability": (6, 1)}, CUDA_13, "'torch==2.7.*'"),
        ({"capability": (12, 0)}, advice.TorchBuild(version="2.7", cuda=(12, 6)), "too new"),
        ({"capability": (3, 5)}, CUDA_13, "--device opencl"),
    ],
)
def test_a_card_that_is_passed_over_gets_the_line_that_would_work(changes, torch, mention):
    assert advice.problem_with(CARD, CUDA_13) is None
    assert mention in advice.problem_with(replace(CARD, **changes), torch)


@pytest.mark.parametrize(("capability", "wanted"), [((8, 6), "-e .[cuda]\n"), ((3, 5), "")])
def test_make_run_installs_only_what_the_card_can_use(monkeypatch, capsys, capability, wanted):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fake_cuda.fake_nvml(monkeypatch, capability)
    advice.main()
    assert capsys.readouterr().out == wanted


@pytest.mark.parametrize(("mask", "visible"), [(None, "abc"), ("", ""), ("2,0", "ac"), ("GPU-b", "b"), ("0,9,1", "a")])
def test_the_mask_hides_cards_as_cuda_does(mask, visible):
    cards = [replace(CARD, uuid=f"GPU-{letter}") for letter in "abc"]
    assert "".join(card.uuid[-1] for card in masked(cards, mask)) == visible


@with_torch
def test_a_full_card_is_skipped(fake_gpu, monkeypatch):
    fake_cuda.fake_nvml(monkeypatch, free_bytes=100 << 20)
    with pytest.raises(Unavailable, match="is full"):
        CudaAdapter.open("cuda", Limits())


@with_torch
def test_the_budget_is_a_share_of_free_memory_and_both_runtimes_are_capped_within_it(fake_gpu, tmp_path):
    import torch

    adapter = CudaAdapter.open(f"cuda:{fake_cuda.UUID}", Limits())
    memory = adapter.memory()
    assert (memory.limit_bytes, memory.used_bytes) == (int(0.8 * fake_cuda.FREE_BYTES), fake_cuda.CONTEXT_BYTES)
    adapter.load(graphs.network_model(tmp_path))
    options = fake_gpu.provider_options[-1]
    caps = fake_gpu.fractions[-1] * fake_cuda.TOTAL_BYTES + int(options["gpu_mem_limit"]) + fake_cuda.CONTEXT_BYTES
    assert caps == pytest.approx(memory.limit_bytes)
    assert (options["use_tf32"], torch.backends.cudnn.allow_tf32) == ("0", False)


@with_torch
@pytest.mark.parametrize(
    ("fault", "error", "mention"), [("no-cudnn", Unavailable, "cuDNN"), ("on-cpu", UnsupportedModel, "Conv")]
)
def test_onnx_runtime_may_not_move_to_the_cpu(fake_gpu, tmp_path, fault, error, mention):
    adapter = CudaAdapter.open("cuda", Limits())
    (tmp_path / fault).touch()
    with pytest.raises(error, match=mention):
        adapter.load(graphs.network_model(tmp_path))
    assert adapter.memory().used_bytes == fake_cuda.CONTEXT_BYTES


@with_torch
@pytest.mark.parametrize(("fault", "error"), [("sticky", DeviceLost), ("provider", DeviceLost), ("oom", OutOfMemory)])
def test_faults_are_told_apart(fake_gpu, tmp_path, fault, error):
    model = graphs.network_model(tmp_path)
    session = CudaAdapter.open("cuda", Limits()).load(model)
    (tmp_path / fault).touch()
    with pytest.raises(error):
        session.run(model.input.sample(1))


@with_torch
def test_graphs_are_replayed_and_their_absence_is_reported(fake_gpu, tmp_path):
    import torch

    from tests.support import torch_network

    class Branching(torch_network.Network):
        def forward(self, x):
            return super().forward(x) * (1 if bool(x.sum() > -1e30) else 2)

    adapter, model = CudaAdapter.open("cuda", Limits()), torch_network.model(tmp_path)
    session = adapter.load(model)
    replays = fake_gpu.replays
    session.run(model.input.sample(3))
    assert (fake_gpu.replays, session.in_flight, session.notes) == (replays + 1, 2, [])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.jit, "load", lambda *_, **__: Branching())
        eager = adapter.load(model)
    assert "without CUDA graphs" in eager.notes[0]
    assert eager.run(model.input.sample(3)) == pytest.approx(session.run(model.input.sample(3)), abs=1e-4)


@with_torch
@pytest.mark.parametrize("weights_moved", [True, False])
def test_everything_that_meets_the_batch_is_on_the_card(tmp_path, weights_moved):
    import torch
    from torch._subclasses import FakeTensorMode

    from tests.support.torch_network import Network
    from tripod_backends.engines.pytorch import Pipeline

    if torch.version.cuda is None:
        pytest.skip("this torch was built without CUDA")
    module, image, device = Network(), graphs.network_model(tmp_path).input, torch.device("cuda", 0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        pipeline = Pipeline(module.to(device) if weights_moved else module, image, device)
        pixels = torch.zeros(image.pixel_shape(2), dtype=torch.uint8)
        if weights_moved:
            assert pipeline(pixels).device == device
        else:
            with pytest.raises(RuntimeError, match=r"(?i)device"):
                pipeline(pixels)
