"""Hub repositories as the hub's cache holds them, and hosts whose user has no home."""

import json
import os

import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import tripod

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def env(tmp_path):
    (tmp_path / "grey.png").write_bytes(flat(2))
    return {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "TRIPOD_CACHE_DIR": str(tmp_path / "cache")}


def snapshot(tmp_path, commit, gain=1, settings=""):
    """As another program leaves it, which has asked for the latest."""
    repository = tmp_path / "hub/models--someone--pets"
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    graphs.save(folder, "model", graphs.quadrants(gain=gain), None)
    (folder / "tripod.toml").write_text(graphs.PLAIN_SETTINGS + settings)
    return folder


def classify(tmp_path, env, model="someone/pets", *flags):
    return tripod("classify", tmp_path / "grey.png", "--model", model, "--json", "--device", "cpu", *flags, env=env)


def best(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["results"][0]["predictions"][0]


def test_a_cached_model_stays_at_its_commit(tmp_path, env):
    snapshot(tmp_path, FIRST)
    assert best(classify(tmp_path, env))["score"] == 2
    snapshot(tmp_path, SECOND, 3)
    assert [best(classify(tmp_path, env, name))["score"] for name in ("someone/pets", f"someone/pets@{SECOND}")] == [
        2,
        6,
    ]


@pytest.mark.parametrize("path", ["names.txt", "{folder}/secret.txt", "../../../../secret.txt", "~/secret.txt"])
def test_a_repositorys_labels_must_be_inside_it(tmp_path, env, path):
    folder = snapshot(tmp_path, FIRST, settings=f"labels = '{path.format(folder=tmp_path)}'")
    (folder / "names.txt").write_text("public\n" * 12)
    (tmp_path / "secret.txt").write_text("private\n" * 12)
    done = classify(tmp_path, env | {"HOME": str(tmp_path)})
    assert best(done)["label"] == "public" if path == "names.txt" else "outside the repository" in done.stderr


def test_without_torch_the_onnx_file_is_served_with_its_processors_defaults(tmp_path, env):
    folder = snapshot(tmp_path, FIRST)
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    (folder / "model.safetensors").write_bytes(b"\x02\0\0\0\0\0\0\0{}")
    (folder / "config.json").write_text('{"model_type": "vit"}')
    (folder / "tripod.toml").write_text('activation = "none"')
    processor = {"image_processor": {"image_processor_type": "ViTImageProcessorFast", "size": 16}}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(torch=None, transformers=None)")
    done = classify(tmp_path, env | {"PYTHONPATH": str(tmp_path)})
    assert (best(done)["score"], "guessed" in done.stderr) == (pytest.approx(2 / 127.5 - 1), False)


@pytest.mark.needs("opencl", "torch")
def test_a_user_with_no_home_needs_only_the_cache(tmp_path, env, monkeypatch):
    import torch

    from tests.support.architectures import scripted

    (tmp_path / "sitecustomize.py").write_text(
        "import pwd\ndef unknown(uid): raise KeyError(uid)\npwd.getpwuid = unknown"
    )
    for name in [
        name for name in os.environ if name.startswith(("HOME", "USER", "LOGNAME", "XDG_", "POCL_", "PYOPENCL_"))
    ]:
        monkeypatch.delenv(name)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = scripted(torch.nn.Sequential(*layers), tmp_path / "~a.pt", 32)
    for home in ({}, {"HOME": "/proc/unwritable"}):
        done = tripod(
            "classify",
            "grey.png",
            "--model",
            model.name,
            "--device",
            "opencl",
            cwd=tmp_path,
            env=env | home | {"PYTHONPATH": str(tmp_path)},
        )
        assert (done.returncode, "opencl:0" in done.stdout) == (0, True), done.stderr
    assert any((tmp_path / "cache/drivers/pocl").iterdir())
    done = tripod("cache", env={"PYTHONPATH": str(tmp_path), "TRIPOD_CACHE_DIR": ""})
    assert (done.returncode, done.stdout.startswith("/nonexistent")) == (0, True)
