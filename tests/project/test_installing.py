"""Tripod as users install it, and on systems that are not Linux."""

import re
import subprocess
import sys

import pytest

from tests.support import graphs
from tests.support.pictures import flat, photo
from tests.support.processes import ROOT, serving

NOT_LINUX = """
import ctypes, os, sys
for name in ("sched_getaffinity", "sched_setscheduler", "SCHED_BATCH"):
    delattr(os, name)
sys.modules["uvloop"] = sys.modules["cykooz_resizer"] = None
load = ctypes.CDLL
ctypes.CDLL = lambda name, *more, **options: load(name, *more, **options) if name else object()
import pathlib
read = pathlib.Path.read_text
pathlib.Path.read_text = lambda self, *more, **options: read(
    pathlib.Path("/absent") if str(self).startswith(("/proc", "/sys")) else self, *more, **options
)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.needs("opencl"))])
def test_it_serves_without_linuxs_calls(tmp_path, device):
    (tmp_path / "sitecustomize.py").write_text(NOT_LINUX)
    with serving(graphs.save(tmp_path), "--device", device, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.classify(flat(3), top_k=0)["scores"] == [3] * 12
        assert "sitecustomize" not in server.log
        assert not any("uvloop" in each.path for each in server.family()[0].memory_maps())


@pytest.mark.slow
@pytest.mark.needs("opencl")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_serves_the_default_model_beside_a_package_called_app(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python, target = tmp_path / "venv/bin/python", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        (target,) = tmp_path.glob("*.whl")
    subprocess.run([python, "-m", "pip", "install", "-q", target], check=True)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").write_text("MINE = True")
    check = "import app, tripod, importlib.util as u; assert app.MINE and tripod.mount and not u.find_spec('torch')"
    subprocess.run([python, "-c", check], cwd=tmp_path, check=True)
    env = {"TRIPOD_CACHE_DIR": str(tmp_path / "cache")}
    with serving("--device", "cpu,opencl", command=[python.with_name("tripod")], cwd=tmp_path, env=env) as server:
        for device in ("cpu", "opencl"):
            assert server.classify(photo("chelsea.png").read_bytes(), device=device)["predictions"][0]["index"] == 285
        for page in ("/", "/docs"):
            files = re.findall(r'"(static/[^"]+)"', server.get(page).text)
            assert len(files) >= 3 and {server.get(f"/{name}").status_code for name in files} == {200}
