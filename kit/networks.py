"""Real architectures with seeded weights, each in another of the formats that people bring."""

import asyncio
import warnings

from tests.support import architectures
from tripod.models.prepare import prepare

FILES = {"resnet": "resnet.onnx", "mobilenet": "mobilenet.pt2", "vit": "vit.pth", "shufflenet": "shufflenet.pt"}
QUICK = ("resnet", "shufflenet")
"""The others take long to export, whatever their size."""

_SETTINGS = """
size = 224
crop_fraction = 0.875
interpolation = "bicubic"
range = [0, 1]
mean = [0.485, 0.456, 0.406]
std = [0.229, 0.224, 0.225]
activation = "none"
"""
_TIMM = {"resnet": "resnet50", "mobilenet": "mobilenetv2_100", "vit": "vit_base_patch16_224"}


def left_out(name, quick):
    return "left out by --quick" if quick and name not in QUICK else None


def module(name, quick):
    """The same weights in every process."""
    import timm
    import torch
    import torchvision

    torch.manual_seed(0)
    if name == "shufflenet":
        built = torchvision.models.get_model("shufflenet_v2_x0_5" if quick else "shufflenet_v2_x1_0")
    else:
        built = timm.create_model("test_resnet" if quick else _TIMM[name])
    for layer in built.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # With half of every ReLU off, random layers magnify rounding far more than trained ones do. With
            # nearly all of it on, their answers hardly depend on the image.
            torch.nn.init.constant_(layer.bias, 0.5)
    return architectures.seeded(built)


def file(name, folder, quick):
    """Made once in `folder`, with its settings."""
    path = folder / FILES[name]
    settings = path.with_suffix(".toml")
    if not settings.exists():
        _save(module(name, quick), path)
        settings.write_text(_SETTINGS + (f'architecture = "timm:{_TIMM[name]}"\n' if path.suffix == ".pth" else ""))
    return path


def model(name, folder, quick):
    """As Tripod imports it."""
    return asyncio.run(prepare(name, str(file(name, folder, quick)))).model


def _save(network, path):
    import torch

    example = (torch.zeros(2, 3, 224, 224),)
    with warnings.catch_warnings(action="ignore"):
        if path.suffix == ".onnx":
            torch.onnx.export(network, example, path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
        elif path.suffix == ".pt2":
            torch.export.save(torch.export.export(network, example, dynamic_shapes=[{0: torch.export.Dim.AUTO}]), path)
        elif path.suffix == ".pth":
            torch.save(network.state_dict(), path)
        else:
            architectures.scripted(network, path)
