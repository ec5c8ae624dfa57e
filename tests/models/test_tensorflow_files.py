"""Keras and TensorFlow Lite files give their own runtimes' scores."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.pictures import encoded
from tests.support.processes import ROOT, serving
from tripod.models.importers.keras_files import _code_in

pytestmark = pytest.mark.needs("tensorflow", "tf_keras", "tf2onnx", "ai_edge_litert", "opencl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    for name in ("new", "new-hdf5"):
        (folder / f"{name}.toml").write_text('resize = "squash"')
    # Each importer's process would load TensorFlow again, so only one file of each format is left to the server's.
    imported = ["new-hdf5.h5", "teachable", "teachable-lite", "uint8.tflite", "int8.tflite"]
    subprocess.run([sys.executable, "-m", "tests.support.keras_files", folder, *imported], cwd=ROOT, check=True)
    (folder / "cut.tflite").write_bytes((folder / "int8.tflite").read_bytes()[:900])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--device", "cpu,opencl") as running:
        assert "Importing new;" in running.log and "Importing described;" in running.log
        yield running


def check(server, folder, file, device):
    known, name = json.loads((folder / "scores.json").read_text()), file.partition(".")[0]
    image = encoded(Image.fromarray(np.uint8(known["pixels"])))
    found = server.classify(image, model=name, device=device, top_k=3)["predictions"]
    found.sort(key=lambda each: each["index"])
    assert 0.1 < np.ptp(known[file]) < 0.99
    # A quantised score moves in steps of 1/256.
    assert [each["score"] for each in found] == pytest.approx(known[file], abs=0.012 if "int8" in name else 1e-4)
    assert name.startswith("new") or [each["label"] for each in found] == ["ant", "bee", "cat"]
    return server.get(f"/v1/models/{name}").json()


@pytest.mark.parametrize("file", ["new.keras", "new-hdf5.h5", "teachable", "teachable-lite", "described.tflite"])
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_float_model_runs_on_every_device(server, folder, file, device):
    assert not any("range" in note for note in check(server, folder, file, device)["notes"])


@pytest.mark.parametrize("file", ["uint8.tflite", "int8.tflite"])
def test_a_quantised_model(server, folder, file):
    assert check(server, folder, file, "cpu")["placements"][0]["precision"] == "int8"


def test_a_file_with_code_is_refused_and_the_code_never_runs(server, folder):
    reasons = {each["name"]: each["reason"] for each in server.get("/health").json()["failed_models"]}
    assert ["Lambda layer" in reasons.pop(name) for name in ("lambda", "lambda-hdf5")] == [True, True]
    assert ([*reasons], "copy it again" in reasons["cut"]) == (["cut"], True)
    assert not (folder / "code ran").exists()


@pytest.mark.parametrize(
    ("layer", "is_code"),
    [
        ({"class_name": "TFOpLambda", "config": {"function": "math.truediv"}}, False),
        ({"class_name": "TFOpLambda", "config": {"function": "io.write_file"}}, True),
        ({"class_name": "TensorFlowOpLayer", "config": {"node_def": {"op": "ReadFile"}}}, True),
        ({"module": "subprocess", "class_name": "run"}, True),
    ],
)
def test_only_arithmetic_may_be_called_by_name(layer, is_code):
    assert any(_code_in({"config": {"layers": [layer]}})) == is_code


def test_what_cannot_be_converted_runs_on_the_cpu_and_says_so(folder, tmp_path):
    (tmp_path / "tf2onnx.py").write_text("raise ImportError('the converter is absent')")
    env = {"PYTHONPATH": str(tmp_path), "TRIPOD_CACHE_DIR": str(tmp_path / "cache")}
    files = ["described.tflite", "uint8.tflite", "int8.tflite"]
    with serving(*(folder / each for each in files), "--device", "opencl", "--fallback", "cpu", env=env) as server:
        for file in files:
            model = check(server, folder, file, "auto")
            assert [each["engine"] for each in model["placements"]] == ["litert"]
            assert "runs only on cpu" in model["refusals"][0]["reason"] and "through LiteRT" in model["notes"][-1]
