import io
import shlex
import subprocess
import sys
import warnings
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.support import architectures
from tests.support.importing import prepared
from tests.support.outputs import as_module, judge
from tests.support.pictures import photo
from tripod import Classifier, UserError
from tripod_backends import Limits
from tripod_backends.registry import adapter_class
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("torch", "torchvision", "timm", "transformers")
slow = pytest.mark.slow


def assert_serves_as(module, model):
    import torch

    from tripod_backends.engines.pytorch import module_pipeline

    pixels = model.input.sample(3)
    with torch.no_grad():
        expected = module(torch.from_numpy(model.input.tensor(pixels))).numpy()
    assert relative_difference(expected[0], expected[1]) > 1e-2
    difference, own = judge(model, pixels, expected), as_module(model, expected.shape[1])
    assert difference(adapter_class("cpu").open("cpu", Limits()).load(model).run(pixels)) < 1e-3
    found = module_pipeline(own, torch.device("cpu")).run(pixels)
    assert (difference(found) if own.torch.features else relative_difference(found, expected)) < 1e-3
    on_torch = adapter_class("cpu").open("cpu", Limits()).load(replace(model, engine="torch", max_batch=3))
    assert on_torch.engine == "torch"
    assert difference(on_torch.run(pixels)) < 1e-3


@pytest.mark.parametrize("kind", ["torchscript", "export"])
def test_an_archive_is_known_by_its_content_and_exported_once(tmp_path, kind):
    import torch

    from tests.support.torch_network import Network

    module, path = Network().eval(), tmp_path / "weights.bin"
    if kind == "torchscript":
        architectures.scripted(module, path, 32)
    else:
        torch.export.save(torch.export.export(module, (torch.zeros(1, 3, 32, 32),)), tmp_path / "a.pt2")
        (tmp_path / "a.pt2").rename(path)
    model = prepared(path).model
    assert model.onnx_path.is_file()
    assert_serves_as(module, model)


def test_a_model_traced_in_training_mode_is_refused(tmp_path):
    import torch

    layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Dropout()]
    with pytest.raises(UserError, match="eval"):
        prepared(architectures.scripted(torch.nn.Sequential(*layers).train(), tmp_path / "a.pt", 32))


@slow
@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0"])
def test_a_fine_tuned_checkpoint_matches_torchvision(tmp_path, name):
    import torch
    import torchvision

    torch.manual_seed(0)
    module = architectures.seeded(torchvision.models.get_model(name, num_classes=7))
    torch.save(module.state_dict(), tmp_path / "a.pth")
    found = prepared(tmp_path / "a.pth", architecture=f"torchvision:{name}")
    assert found.classes == 7
    assert_serves_as(module, found.model)


@pytest.mark.parametrize("form", ["nested", "lightning", "parallel", "safetensors"])
@pytest.mark.parametrize("architecture", ["torchvision:shufflenet_v2_x0_5", "timm:test_resnet"])
def test_checkpoints_in_their_usual_wrappings(tmp_path, form, architecture):
    import safetensors.torch
    import timm
    import torch
    import torchvision

    from tripod_backends.engines.checkpoints import module_from_checkpoint

    library, name = architecture.split(":")
    weights = (timm.create_model if library == "timm" else torchvision.models.get_model)(
        name, num_classes=7
    ).state_dict()
    wrapped = {
        "nested": {"epoch": 3, "model_state_dict": weights, "optimizer": {"state": {}}},
        "lightning": {"state_dict": {f"model.{key}": value for key, value in weights.items()}, "epoch": 3},
        "parallel": {f"module.{key}": value for key, value in weights.items()},
    }
    path = tmp_path / "checkpoint"
    safetensors.torch.save_file(weights, path) if form == "safetensors" else torch.save(wrapped[form], path)
    found = module_from_checkpoint(path, architecture).state_dict()
    assert all(torch.equal(found[key], value) for key, value in weights.items())


@slow
def test_a_training_scripts_checkpoint_gives_its_head_and_its_class_names(tmp_path):
    import torch
    import torchvision

    torch.manual_seed(0)
    module = torchvision.models.shufflenet_v2_x0_5()
    module.fc = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1024, 3))
    module = architectures.seeded(module)
    extras = {"accuracy": np.float64(0.9), "losses": np.zeros(2, "f4"), "class_to_idx": {"b": 1, "a": 0, "c": 2}}
    torch.save({"model_state_dict": module.state_dict(), **extras}, tmp_path / "a.pth")
    found = prepared(tmp_path / "a.pth", architecture="torchvision:shufflenet_v2_x0_5")
    assert found.labels == ["a", "b", "c"]
    assert_serves_as(module, found.model)


def test_a_pickled_network_gets_an_export_line_that_works(tmp_path):
    import torch

    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    for zipped in (False, True):
        torch.save(torch.nn.Sequential(*layers), tmp_path / "it's.pt", _use_new_zipfile_serialization=zipped)
        with pytest.raises(UserError, match="export it to ONNX with: python -c") as caught:
            prepared(tmp_path / "it's.pt")
    subprocess.run([sys.executable, *shlex.split(str(caught.value).partition("with: ")[2])[1:]], check=True)
    assert prepared(tmp_path / "it's.onnx").classes == 4


def test_a_yolo_checkpoint_gets_yolos_export_line(tmp_path):
    with zipfile.ZipFile(tmp_path / "best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"\x80\x02cultralytics.nn.tasks\nClassificationModel\n.")
    with pytest.raises(UserError, match=f"yolo export model={tmp_path}/best.pt format=onnx"):
        prepared(tmp_path / "best.pt")


def test_a_checkpoint_never_runs_code(tmp_path):
    import torch

    from tripod_backends import UnsupportedModel
    from tripod_backends.engines.checkpoints import module_from_checkpoint

    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    torch.save({"state_dict": {"a": torch.ones(1)}, "extra": Writes()}, tmp_path / "a.pth")
    with pytest.raises(UnsupportedModel):
        module_from_checkpoint(tmp_path / "a.pth", "torchvision:resnet18")
    assert not (tmp_path / "written").exists()


def library_scores(hub_id, image):
    import timm
    import torch
    import transformers

    from tripod.models.hub import fetch

    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if hub_id.startswith("timm/"):
            module = timm.create_model(f"local-dir:{fetch(hub_id)}", pretrained=True).eval()
            logits = module(timm.data.create_transform(**timm.data.resolve_model_data_config(module))(image)[None])
        else:
            inputs = transformers.AutoImageProcessor.from_pretrained(fetch(hub_id))(image, return_tensors="pt")
            logits = transformers.AutoModelForImageClassification.from_pretrained(fetch(hub_id))(**inputs).logits
    return logits.softmax(1)[0].numpy()


@pytest.mark.parametrize(
    "hub_id",
    [
        "microsoft/resnet-50",
        pytest.param("timm/resnet18.a1_in1k", marks=slow),
        pytest.param("google/vit-base-patch16-224", marks=slow),
    ],
)
def test_a_hub_model_answers_as_its_own_library_does_and_then_starts_offline(hub_id, monkeypatch):
    data = photo("chelsea.png").read_bytes()
    expected = library_scores(hub_id, Image.open(io.BytesIO(data)).convert("RGB"))
    monkeypatch.setattr("tripod.models.hub._download", lambda *_: pytest.fail("it went to the network"))
    with Classifier(hub_id, device="cpu") as classifier:
        assert np.abs(classifier.classify(data, top_k=0)[0]["scores"] - expected).max() < 0.01
        assert "cat" in classifier.classify(data)[0]["predictions"][0]["label"]
