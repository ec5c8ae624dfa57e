"""Every kernel and tile under Oclgrind and between guard regions, and on two more drivers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
needs, slow = pytest.mark.needs, pytest.mark.slow
pytestmark = needs("opencl")


def python(*arguments, prefix=(), **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "backends"])), **environment}
    done = subprocess.run(
        [*prefix, sys.executable, *arguments], capture_output=True, text=True, env=environment, cwd=ROOT
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


@needs("oclgrind")
@pytest.mark.parametrize("subject", ["kernel", pytest.param("tile", marks=slow)])
def test_oclgrind_finds_no_race_and_no_bad_access_in_any(tmp_path, subject):
    log, paths = tmp_path / "log", [tmp_path / "graph.onnx"] if subject == "kernel" else []
    oclgrind = ["oclgrind", "--data-races", "--uninitialized", "--local-mem-size", "32768", "--log", log]
    said = python("-m", "tests.support.every_kernel", *paths, prefix=oclgrind)
    assert said.split() == ["Oclgrind", "Simulator", "32768"]
    assert log.read_text()[:3000] == ""


@slow
@pytest.mark.parametrize("kind", ["fp32", "fp16", "int8", "dots"])
def test_every_tile_stays_between_the_guards(kind):
    from tests.support import every_tile, opencl

    runtime = opencl.Guarded()
    for tile in every_tile.TILES:
        every_tile.check(runtime, tile, kind)


@pytest.fixture
def tools(tmp_path, monkeypatch):
    from benchmarks.vendors import TOOLS

    monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path))
    if not (TOOLS / ".drivers").exists():
        reason = f"Intel's and Mesa's drivers are absent; run: benchmarks/compilers.sh {TOOLS} --drivers"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return TOOLS


def described(**environment):
    code = (
        "from tests.support.opencl import Guarded; found = Guarded(); print(found.device.platform.name, found.traits)"
    )
    return python("-c", code, **environment)


def passed(*arguments, **environment):
    said = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu", *arguments, **environment)
    assert " passed" in said and "skipped" not in said, said[-2000:]


@pytest.fixture
def intel(tools):
    folder = tools / "intel-cpu"
    return {"OCL_ICD_VENDORS": str(folder / "etc/OpenCL/vendors"), "LD_PRELOAD": str(folder / "lib/libstdc++.so.6")}


@slow
def test_intels_runtime_keeps_the_contract(intel):
    assert "Intel" in described(**intel)
    passed("tests/backends/test_contract.py", "-k", "opencl", **intel)


@slow
def test_intels_runtime_runs_real_sub_groups_halves_and_dot_products(intel):
    assert all(fact in described(**intel) for fact in ("sub_groups='intel'", "half_arithmetic=True", "dot='khronos'"))
    python("-m", "tests.support.every_tile", **intel)


@slow
def test_rusticl_posing_as_a_gpu_keeps_the_contract(tools):
    libraries = tools / "usr/lib/x86_64-linux-gnu"
    rusticl = {"OCL_ICD_VENDORS": str(libraries / "libRusticlOpenCL.so.1")}
    rusticl |= {"RUSTICL_ENABLE": "llvmpipe", "RUSTICL_DEVICE_TYPE": "gpu"}
    said = described(**rusticl)
    assert "rusticl" in said and "is_cpu=False" in said
    passed("tests/backends/test_contract.py", "-k", "opencl and tiled", **rusticl)
