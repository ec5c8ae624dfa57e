import pytest


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    """Faults are files in `tmp_path`."""
    from tests.support.plugins import fake_cuda

    monkeypatch.setenv("FAULTS", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fake_cuda.fake_nvml(monkeypatch)
    return fake_cuda.fake_runtimes(monkeypatch)


@pytest.fixture(scope="module")
def runtime():
    from tests.support.opencl import Guarded

    return Guarded()
