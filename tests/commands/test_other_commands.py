import json
import os
import tomllib

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import graph, node
from tests.support.pictures import encoded, picture
from tests.support.processes import plugins, tripod
from tripod.trials import host_checks

opencl = pytest.mark.needs("opencl")


def test_version_help_and_completion():
    assert tripod("--version").stdout.startswith("tripod 0.")
    assert "Examples:" in tripod("serve", "--help").stdout
    assert "--install-completion" in tripod("--help").stdout


def test_devices_says_why_a_backend_has_none(tmp_path):
    env = {"OCL_ICD_VENDORS": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    assert "pocl-opencl-icd" in tripod("devices", env=env).stdout
    assert [each["id"] for each in json.loads(tripod("devices", "--json", env=env).stdout)["devices"]] == ["cpu"]


@opencl
def test_doctor_computes_on_every_device_and_explains_failures(tmp_path):
    env = plugins(tmp_path, opencl="faulty_opencl:Adapter") | {"CUDA_VISIBLE_DEVICES": ""}
    assert tripod("doctor", env=env).stdout.count("ran a test network correctly") >= 2
    (tmp_path / "dead").touch()
    done = tripod("doctor", env=env | {"TRIPOD_CACHE_DIR": f"{__file__}/cache"})
    assert done.returncode == 1
    assert "listed but cannot run a kernel" in done.stdout and "set TRIPOD_CACHE_DIR" in done.stdout


@pytest.mark.parametrize(
    ("files", "accessible", "mention"),
    [
        (["dev/nvidiactl"], True, "nvidia.icd"),
        (["dev/dri/renderD128", "etc/OpenCL/vendors/rusticl.icd"], True, "RUSTICL_ENABLE"),
        (["dev/dri/renderD128", "etc/OpenCL/vendors/pocl.icd"], True, "no ICD file"),
        (["dev/kfd", "etc/OpenCL/vendors/amdocl64.icd"], False, "render"),
    ],
)
def test_doctor_knows_why_a_gpu_is_missing(tmp_path, monkeypatch, files, accessible, mention):
    assert list(host_checks.opencl_drivers(tmp_path, {}, has_opencl_gpu=False)) == []
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr(os, "access", lambda *_: accessible)
    (problem,) = host_checks.opencl_drivers(tmp_path, {}, has_opencl_gpu=False)
    assert mention in problem


def test_doctor_notices_both_wheels():
    assert "pip uninstall" in next(host_checks.wheels({"onnxruntime", "onnxruntime-gpu"}))


@opencl
def test_inspect(tmp_path):
    path = graphs.save(tmp_path, proto=graphs.quadrants(batch=1))
    report = json.loads(tripod("inspect", path, "--json", env={"CUDA_VISIBLE_DEVICES": ""}).stdout)
    assert {each["backend"]: each["runs"] for each in report["backends"]} == {
        "cpu": True,
        "opencl": True,
        "cuda": False,
    }
    text = tripod("inspect", path, "--device", "cpu").stdout
    assert all(word in text for word in ("gpu_0/data_0", "repair", "guess", "settings", "at batch 1"))


@opencl
@pytest.mark.slow
def test_bench_and_tune(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path / "cache"))
    path = graphs.save(tmp_path, proto=graphs.network())
    assert "Recommended: --device " in tripod("bench", path, "--seconds", "0").stdout
    assert "layer shapes changed" in tripod("tune", path).stdout
    assert list(tmp_path.glob("cache/tuning/*.json"))
    assert "GFLOP/s" in tripod("bench", path, "--layers").stdout


def nearest_colour_model(folder):
    """Says which of eight colours an image is nearest to, given BGR at 0..255, after a background class."""
    colours = np.random.default_rng(0).integers(0, 256, (8, 3))
    weights = np.vstack([np.zeros(3), 2 * colours[:, ::-1]]) / 500
    bias = np.append(-100, -(colours**2).sum(axis=1) / 500)
    nodes = [node("GlobalAveragePool", "x", "a"), node("Flatten", "a", "b"), node("Gemm", "b w bias", "y", transB=1)]
    constants = {"w": weights.astype(np.float32), "bias": bias.astype(np.float32)}
    for index, colour in enumerate(colours):
        (folder / f"images/colour_{index}").mkdir(parents=True)
        (folder / f"images/colour_{index}/a.png").write_bytes(encoded(picture([colour] * 4)))
    return graphs.save(folder, "colours", graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 9]}, constants), "# Mine.\n")


@pytest.mark.parametrize("named", [True, False])
def test_find_recipe_recovers_order_range_and_offset(tmp_path, named):
    path, source = nearest_colour_model(tmp_path), tmp_path / "images"
    if named:
        path.with_suffix(".toml").write_text(f"# Mine.\nlabels = {[f'Colour {i}' for i in range(8)]}\n")
    else:
        source = tmp_path / "images.csv"
        source.write_text("\ufeffFile;Label\r\n" + "".join(f"colour_{i}/a.png;{i}\r\n" for i in range(8)), "utf-8")
    assert tripod("eval", path, source, "--find-recipe", "--device", "cpu").returncode == 0
    text = path.with_suffix(".toml").read_text()
    found = tomllib.loads(text)
    assert (text[:7], found["channel_order"], found["range"], found["label_offset"]) == ("# Mine.", "bgr", [0, 255], 1)
    (row,) = json.loads(tripod("eval", path, source, "--json", "--device", "cpu").stdout)["devices"]
    assert (row["images"], row["top_1"], row["top_5"]) == (8, 1, 1)


def test_quantize_writes_a_model_that_serves_with_its_settings(tmp_path):
    nearest_colour_model(tmp_path)
    path = graphs.save(tmp_path, "net", graphs.network(), f'recipe = "inception"\nlabels = {list("abcdefghij")}')
    done = tripod("quantize", path, "--images", tmp_path / "images", "-o", tmp_path / "int8.onnx", "--json")
    assert (json.loads(done.stdout)["calibrated"], json.loads(done.stdout)["checked"]) == (2, 6)
    original, quantised = (
        json.loads(tripod("classify", tmp_path / "images", "--model", each, "--device", "cpu", "--json").stdout)[
            "results"
        ]
        for each in (path, tmp_path / "int8.onnx")
    )
    assert original != quantised
    assert [each["predictions"][0]["label"] for each in original] == [
        each["predictions"][0]["label"] for each in quantised
    ]
    timed = tripod("bench", tmp_path / "int8.onnx", "--device", "cpu", "--seconds", "0", "--json")
    assert json.loads(timed.stdout)["recommended"] == "--device cpu"
    assert "overwrite" in tripod("quantize", path, "--images", tmp_path, "-o", path).stderr
