"""The CPU adapter's cache of optimised graphs never changes an answer."""

from dataclasses import replace

import pytest

from tests.support import graphs
from tripod_backends import Limits, host
from tripod_backends.cpu.adapter import CpuAdapter
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("onnxruntime")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    """It claims to be large, since only those are cached."""
    path = graphs.save(tmp_path, "net", graphs.network(width=32))
    return replace(graphs.network_model(tmp_path), onnx_path=path, weight_bytes=64 << 20)


def assert_right(model, width=32):
    session, pixels = CpuAdapter.open("cpu", Limits()).load(model), model.input.sample(3)
    expected = graphs.network_scores(model.input.tensor(pixels), width=width)
    assert relative_difference(session.run(pixels), expected) < 1e-4
    session.close()


def test_an_entry_is_made_once(cache, model):
    assert_right(model)
    (weights,) = cache.glob("optimised/*/weights")
    made = weights.stat().st_mtime_ns
    assert_right(model)
    assert weights.stat().st_mtime_ns == made


@pytest.mark.parametrize("name", ["weights", "model.onnx", "seal"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"\xbf" * len(data)])
def test_a_damaged_entry_is_rebuilt(cache, model, name, damage):
    assert_right(model)
    (path,) = cache.glob(f"optimised/*/{name}")
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert_right(model)
    assert path.read_bytes() != damaged


def test_a_changed_model_replaces_its_entry(cache, model, tmp_path):
    assert_right(model)
    graphs.save(tmp_path, "net", graphs.network(width=16))
    assert_right(model, width=16)
    assert len([*cache.glob("optimised/*")]) == 1


def test_another_processor_gets_its_own_entry(cache, model, monkeypatch):
    assert_right(model)
    monkeypatch.setattr(host, "processor_flags", lambda: ["sse2"])
    assert_right(model)
    assert len([*cache.glob("optimised/*")]) == 2


def test_a_cache_that_cannot_be_written_is_done_without(cache, model):
    cache.write_text("a file, where a folder should be")
    assert_right(model)
