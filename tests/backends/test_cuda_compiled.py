"""The compiled graph and cudnn.benchmark: with the real Inductor on the CPU, and beside each other on the fake card."""

import gc
import os
import weakref
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from tests.backends.test_cuda import is_right
from tests.support import graphs
from tripod_backends import Limits, Unavailable
from tripod_backends.cuda import sizing, variants
from tripod_backends.cuda.adapter import CudaAdapter
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("torch")


@pytest.fixture
def adapter(fake_gpu):
    return CudaAdapter.open("cuda", Limits())


def load(adapter, model, variant, max_batch):
    return adapter.load(replace(model, variant=variant.name, max_batch=max_batch))


def cpu_pipeline(model):
    import torch

    from tripod_backends.engines.pytorch import graph_pipeline
    from tripod_backends.engines.torch_graph.module import program_for

    return graph_pipeline(model, program_for(model), torch.device("cpu"))


@pytest.fixture
def inductor(monkeypatch, tmp_path):
    """Gives a function that counts the misses and hits of Inductor's cache. Plain C++ keeps the build short."""
    from torch._dynamo.utils import counters
    from torch._inductor import config

    monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "elsewhere"))
    counters.clear()
    with config.patch({"cpp.simdlen": 1, "cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}):
        yield lambda: (counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])


def test_inductor_fuses_the_graph_and_caches_the_code_without_the_weights(inductor, tmp_path):
    from torch.profiler import profile

    def operations(images):
        with profile() as seen:
            scores = pipeline.run(pixels[:images])
        assert is_right(scores, model, pixels[:images], 1e-5)
        return {event.name for event in seen.events()}

    model = graphs.network_model(tmp_path)
    pipeline, pixels = cpu_pipeline(model), model.input.sample(3)
    pipeline.compile([2])
    passes = {"aten::relu_", "aten::add_"}
    assert passes <= operations(3) and not passes & operations(2)
    assert inductor() == (1, 0)
    assert any((tmp_path / "cache/compiled/fxgraph").iterdir()) and not (tmp_path / "elsewhere").exists()
    assert os.environ["TRITON_CACHE_DIR"].startswith(str(tmp_path / "cache"))

    retrained = cpu_pipeline(replace(model, onnx_path=graphs.save(tmp_path, "other", graphs.network(seed=1), None)))
    retrained.compile([2])
    assert inductor() == (1, 1)
    expected = graphs.network_scores(model.input.tensor(pixels[:2]), seed=1)
    assert relative_difference(retrained.run(pixels[:2]), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.needs("pyopencl")
def test_inductor_compiles_every_kind_of_step(inductor):
    import torch

    from tests.support.every_kernel import SHAPE, network
    from tests.support.torch_graphs import program
    from tripod_backends.engines.torch_compiled import CompiledModule
    from tripod_backends.engines.torch_graph.module import GraphModule

    items = np.random.default_rng(1).standard_normal((3, *SHAPE), np.float32)
    module = GraphModule(program(network(), SHAPE, channels_last=True), torch.device("cpu"))
    compiled = CompiledModule(module, [torch.empty(items.shape)])
    with torch.inference_mode():
        found = compiled(torch.tensor(items)).numpy()
    assert inductor() == (1, 0)
    assert relative_difference(found, graphs.reference(network(), items)) < 1e-4


def test_a_compiled_module_that_is_dropped_frees_its_weights(fake_gpu, tmp_path, monkeypatch):
    from tripod_backends.engines.torch_graph.tensors import Place

    def put(place, values, plain=Place.put):
        weights.append(weakref.ref((tensor := plain(place, values)).untyped_storage()))
        return tensor

    weights = []
    monkeypatch.setattr(Place, "put", put)
    pipeline = cpu_pipeline(graphs.network_model(tmp_path))
    pipeline.compile([1])
    assert any(each() is not None for each in weights)
    del pipeline
    gc.collect()
    assert all(each() is None for each in weights)


@pytest.mark.parametrize(("max_batch", "sizes"), [(1, [1]), (2, [1, 2]), (24, [1, 16, 24]), (128, [1, 64, 128])])
def test_at_most_three_batch_sizes_are_compiled(max_batch, sizes):
    assert sizing.compiled_sizes(sizing.buckets(max_batch)) == sizes


def test_all_torch_variants_share_the_card_and_answer_in_turns(fake_gpu, adapter, tmp_path, monkeypatch):
    import torch

    from tests.support import torch_network

    model = replace(graphs.network_model(tmp_path, engine="torch"), torch=torch_network.model(tmp_path).torch)
    listed, used_bytes, switches = variants.variants_for(model), adapter.memory().used_bytes, set()
    assert (listed[0], len(listed)) == (variants.GRAPH, 5)
    assert [each for each in listed if each.slow_build] == [variants.COMPILED] == listed[-1:]
    fake_gpu.cost = lambda *_: switches.add(torch.backends.cudnn.benchmark) or 0
    with ExitStack() as stack:
        sessions = []
        for variant in listed:
            switches.clear()
            sessions.append(stack.enter_context(closing(load(adapter, model, variant, 2))))
            assert (True in switches) == (variant in variants.BENCHMARKED) and not torch.backends.cudnn.benchmark
            assert sessions[-1].notes == []
        assert fake_gpu.compiled_sizes == [1, 2]
        for images in (2, 1):
            batches = [model.input.sample(images, seed) for seed in range(len(sessions))]
            started = [session.start(pixels) for session, pixels in zip(sessions, batches, strict=True)]
            assert all(is_right(collect(), model, pixels) for collect, pixels in zip(started, batches, strict=True))
    assert adapter.memory().used_bytes == used_bytes


def test_a_wired_in_batch_is_compiled_once(fake_gpu, adapter, tmp_path):
    path = graphs.save(tmp_path, proto=graphs.quadrants(batch=3))
    model = graphs.network_model(tmp_path, fixed_batch=3, onnx_path=path)
    model = replace(model, input=replace(model.input, name="gpu_0/data_0", height=16, width=16), outputs=12)
    pixels = model.input.sample(4)
    means = model.input.tensor(pixels).reshape(-1, 3, 2, 8, 2, 8).mean(axis=(3, 5)).reshape(-1, 12)
    assert relative_difference(load(adapter, model, variants.COMPILED, 4).run(pixels), means) < 1e-5
    assert fake_gpu.compiled_sizes == [3]


def test_a_missing_compiler_is_named_with_its_remedy_and_leaves_nothing_behind(adapter, tmp_path):
    import torch

    (tmp_path / "no-compiler").touch()
    used_bytes = adapter.memory().used_bytes
    with pytest.raises(Unavailable, match=r"Failed to find C compiler.*apt-get install gcc python3-dev"):
        load(adapter, graphs.network_model(tmp_path), variants.COMPILED, 2)
    assert adapter.memory().used_bytes == used_bytes and not torch.backends.cudnn.benchmark
