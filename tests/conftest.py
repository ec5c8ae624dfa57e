"""Shared by all tests. `tests/backends` must run without FastAPI or pydantic, so neither is imported here."""

import gc
import importlib.util
import os
import shutil
from functools import cache

import pytest

# torch's threads would spin while they wait for each other, on cores that other tests are using.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Walking torch's objects takes a quarter of the time of importing it. Garbage is also collected before each test.
gc.set_threshold(50_000)

# These start first, so that no worker is left to finish one alone.
_LONGEST_FILES = ("test_opencl", "test_operators", "test_recovery", "test_versions")


@cache
def _lacking(need):
    """How to get what a test needs, or None if it is here."""
    if need in ("opencl", "opencl-gpu"):
        if importlib.util.find_spec("pyopencl") is None:
            return "pyopencl is not installed; run: pip install pyopencl"
        from tripod_backends import Unavailable
        from tripod_backends.opencl.adapter import OpenClAdapter

        try:
            kinds = [device.kind for device in OpenClAdapter.devices()]
        except Unavailable as error:
            return str(error)
        return None if need == "opencl" or "gpu" in kinds else "OpenCL sees no GPU; install its vendor's driver"
    if need == "onnxruntime-cuda":
        import onnxruntime

        has_provider = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        return None if has_provider else "this onnxruntime has no CUDA provider; install onnxruntime-gpu"
    if need in ("oclgrind", "chromium", "curl", "openssl"):
        return None if shutil.which(need) else f"{need} is not installed; run: apt-get install {need}"
    if need in ("helm", "docker-compose"):
        return None if shutil.which(need) else f"{need} is not installed; see .ci/run for one way to get it"
    return None if importlib.util.find_spec(need) else f"{need} is not installed; run: make test"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives each file to one of xdist's workers, since its tests share servers.

    The files that use timm or transformers all go to the same worker, so that only one imports those libraries.
    """
    needing = {item.path for item in items if {"timm", "transformers"} & _needs(item)}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("hub" if item.path in needing else item.path.stem))
    items.sort(key=lambda item: item.path not in needing and item.path.stem not in _LONGEST_FILES)


def _needs(item):
    return {need for mark in item.iter_markers("needs") for need in mark.args}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for need in sorted(_needs(item)):
        if reason := _lacking(need):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the whole run, also under xdist, whose workers' folders are in the run's own."""
    base = tmp_path_factory.getbasetemp()
    (folder := (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("TRIPOD_", "OTEL_"))]:
            patch.delenv(name)
        patch.setenv("TRIPOD_CACHE_DIR", str(folder))
        # Kernels take long to compile, so all tests share them.
        patch.setenv("POCL_CACHE_DIR", os.environ.get("POCL_CACHE_DIR") or os.path.expanduser("~/.cache/pocl/kcache"))
        yield folder


@cache
def _lasting_context():
    import pyopencl as cl

    from tripod_backends.opencl.discovery import inventory

    return cl.Context([next(iter(inventory().values()))])


@pytest.fixture(autouse=True)
def _opencl_stays_open(request):
    """PoCL drops its library of built-in functions with the last context, and is slow to parse it for the next one."""
    if "opencl" in _needs(request.node):
        _lasting_context()


@pytest.fixture(autouse=True)
def _no_tuning_is_shared(shared_cache):
    """Winners depend on timing, and would change the kernels and the memory of whichever tests came next."""
    yield
    if (shared_cache / "tuning").exists():
        shutil.rmtree(shared_cache / "tuning")
        pytest.fail("a test that tunes needs a TRIPOD_CACHE_DIR of its own")


@pytest.fixture(autouse=True)
def _old_objects_are_frozen():
    """Each load collects garbage, which takes most of a second if it walks torch's and TensorFlow's objects."""
    gc.collect()
    gc.freeze()
