"""Checkpoints as training scripts save them: each gives its own network's answer, or names what was left out."""

import asyncio
import copy
import json
import pickle
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest

from tests.support import architectures
from tripod import UserError
from tripod.models.metadata import ImportOptions
from tripod.models.prepare import assemble, prepare
from tripod.models.sources import locate
from tripod_backends import UnsupportedModel

pytestmark = pytest.mark.needs("torch", "torchvision", "timm")

RESNET, SHUFFLENET = "timm:test_resnet", "torchvision:shufflenet_v2_x0_5"
FOLDERS = sorted(map(str, range(1, 13)))
# What timm's train.py saves when no option is given, as far as the names could seem to matter.
TIMM_DEFAULTS = dict.fromkeys(["gp", "img_size", "in_chans", "input_size", "crop_pct", "mean", "std", "bn_eps"])
TIMM_DEFAULTS |= {"interpolation": "", "class_map": "", "model_kwargs": {}, "batch_size": 128, "fast_norm": False}
TIMM_DEFAULTS |= {"train_interpolation": "random", "lr_noise_std": 1.0, "clip_mode": "norm", "output": Path("out")}


def network(architecture=RESNET, classes=3, **options):
    import timm
    import torch
    import torchvision

    torch.manual_seed(0)
    library, name = architecture.split(":")
    create = timm.create_model if library == "timm" else torchvision.models.get_model
    module = create(name, num_classes=classes, **options)
    return module.eval() if "in_chans" in options or "vit" in name else architectures.seeded(module, 64)


def under(prefix, module):
    return {f"{prefix}.{key}": value for key, value in module.state_dict().items()}


def halved(module):
    other = copy.deepcopy(module)
    for parameter in other.parameters():
        parameter.data *= 0.5
    return other


@pytest.fixture
def opened(tmp_path):
    import torch

    from tripod_backends.engines.checkpoints import open_checkpoint

    def save_and_open(saved, architecture=RESNET):
        torch.save(saved, tmp_path / "best.pth")
        return open_checkpoint(tmp_path / "best.pth", architecture)

    return save_and_open


def assert_same(checkpoint, module, *mentions, shape=(3, 64, 64)):
    """The answers agree, and there is one note for each mention."""
    import torch

    images = torch.randn(2, *shape, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        torch.testing.assert_close(checkpoint.module.eval()(images), module(images), rtol=1e-5, atol=1e-8)
    assert len(checkpoint.notes) == len(mentions), checkpoint.notes
    assert all(mention in note for mention, note in zip(mentions, checkpoint.notes, strict=True)), checkpoint.notes


def test_a_checkpoint_without_an_architecture_asks_for_one(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pth", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({}, protocol=2))
    with pytest.raises(UserError, match="holds weights but no network; add --architecture"):
        asyncio.run(prepare("a", str(tmp_path / "a.pth")))


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("test_resnet", {}, {}),
        ("test_resnet", {"gp": "max"}, {"global_pool": "max"}),
        ("test_resnet", {"gp": "catavgmax"}, {"global_pool": "catavgmax"}),
        ("test_resnet", {"model_kwargs": {"act_layer": "silu"}}, {"act_layer": "silu"}),
        ("test_efficientnet", {"bn_eps": 0.1}, {"bn_eps": 0.1}),
    ],
)
def test_timms_own_saver_and_its_arguments(tmp_path, name, arguments, options):
    import torch
    from timm.utils import CheckpointSaver

    from tripod_backends.engines.checkpoints import open_checkpoint

    module = network(f"timm:{name}", **options)
    optimiser = torch.optim.SGD(module.parameters(), lr=0, momentum=0.9)
    module(torch.zeros(1, 3, 32, 32)).sum().backward()
    optimiser.step()
    args = Namespace(**TIMM_DEFAULTS | arguments, model=name)
    CheckpointSaver(module, optimiser, args, checkpoint_dir=str(tmp_path)).save_checkpoint(0, 0.5)
    assert_same(open_checkpoint(tmp_path / "model_best.pth.tar", f"timm:{name}"), module)


def test_saved_arguments_cannot_make_timm_open_other_files(opened, tmp_path):
    kwargs = {"checkpoint_path": str(tmp_path / "absent.pth"), "pretrained": True}
    assert_same(opened({"state_dict": (module := network()).state_dict(), "args": {"model_kwargs": kwargs}}), module)


def test_the_moving_average_is_served_as_timms_loader_takes_it(opened, tmp_path):
    from timm.models import load_checkpoint

    checkpoint = opened({"state_dict": network().state_dict(), "state_dict_ema": under("module", halved(network()))})
    load_checkpoint(module := network(), str(tmp_path / "best.pth"))
    assert_same(checkpoint, module, "state_dict_ema is served, and not state_dict")


@pytest.mark.parametrize("updates", [0, 1])
def test_torchvisions_reference_script(opened, updates):
    from torch.optim.swa_utils import AveragedModel

    average = AveragedModel(halved(module := network(SHUFFLENET)))
    average.n_averaged += updates
    args = Namespace(model="shufflenet_v2_x0_5", val_resize_size=80, val_crop_size=64, interpolation="bicubic")
    args.train_crop_size, args.norm_weight_decay, args.lr_step_size = 48, 0.0, 30
    checkpoint = opened({"model": module.state_dict(), "model_ema": average.state_dict(), "args": args}, SHUFFLENET)
    assert_same(checkpoint, average.module if updates else module, "several sets of weights")
    assert checkpoint.recipe == {"size": (64, 64), "crop_fraction": 0.8, "interpolation": "bicubic"}


def test_a_lightning_module_with_a_loss_and_a_second_name_for_its_layers(opened):
    import torch

    module = network(global_pool="max")
    state = under("model._orig_mod", module) | under("features", torch.nn.Sequential(*module.children()))
    state |= {"criterion.weight": torch.ones(3), "val_acc.total": torch.tensor(5)}
    hyper = {
        "lr": 0.1,
        "global_pool": "max",
        "image_size": [48, 64],
        "mean": 0.5,
        "std": [0.2] * 3,
        "task": "multilabel",
    }
    callbacks = {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5), "current_score": torch.tensor(0.5)}}
    checkpoint = opened({"state_dict": state, "hyper_parameters": hyper, "callbacks": callbacks})
    assert_same(checkpoint, module)
    assert checkpoint.recipe == {"size": (48, 64), "mean": (0.5,), "std": (0.2,) * 3, "activation": "sigmoid"}


def test_one_part_wrapped_in_data_parallel_under_an_unknown_key(opened):
    state = (module := network(SHUFFLENET)).state_dict()
    wrapped = {key.replace("stage2.", "stage2.module."): value for key, value in state.items()}
    assert_same(opened({"best_model_wts": wrapped, "input_size": 1024}, SHUFFLENET), module, "input_size=1024")


def test_a_grey_stem(opened):
    import torch

    assert_same(opened((module := network(in_chans=1)).state_dict()), module, shape=(1, 64, 64))
    module = network(SHUFFLENET)
    module.conv1[0] = torch.nn.Conv2d(1, 24, 3, 2, 1)
    assert_same(opened(module.state_dict(), SHUFFLENET), module, "grey images", shape=(1, 64, 64))
    with pytest.raises(UnsupportedModel, match="takes 4 channels"):
        opened(network(in_chans=4).state_dict())


def test_a_head_behind_a_dropout(opened):
    import torch

    module = network()
    module.fc = torch.nn.Sequential(torch.nn.Dropout(), module.fc).eval()
    assert_same(opened(module.state_dict()), module, "fc.1.weight was taken to be the head")


def test_a_transformers_size_and_pooling_are_read_from_its_tensors(opened):
    module = network("timm:test_vit", img_size=64, global_pool="avg")
    checkpoint = opened(module.state_dict(), "timm:test_vit")
    assert_same(checkpoint, module, "pools its tokens")
    assert checkpoint.recipe == {"size": (64, 64)}


@pytest.mark.parametrize("backbone_classes", [0, 1000])
@pytest.mark.parametrize("form", ["one state_dict", "two state_dicts"])
def test_a_head_on_the_backbones_features(opened, backbone_classes, form):
    import torch

    backbone = network(classes=backbone_classes)
    head = torch.nn.Sequential(
        torch.nn.Dropout(), torch.nn.Linear(backbone.num_features, 3, bias=form[0] == "o")
    ).eval()
    together = under("backbone", backbone) | under("head", head)
    checkpoint = opened(together if form[0] == "o" else {"model": backbone.state_dict(), "head": head.state_dict()})
    backbone.fc = head
    assert_same(checkpoint, backbone, "head.1.weight was taken to be the head")


@pytest.mark.parametrize(
    ("classes", "shapes"),
    [
        (8, {"head.weight": (3, 8), "head.bias": (3,)}),
        (1000, {"head.weight": (3, 1000)}),
        (3, {"colour.weight": (5, 96)}),
        (0, {"head.0.weight": (16, 96), "head.2.weight": (3, 16)}),
        (0, {"neck.running_mean": (96,), "head.weight": (3, 96)}),
        (0, {"pool.p": (1,), "head.weight": (3, 96)}),
        (3, {"to_rgb.weight": (3, 1, 1, 1)}),
        (3, {"temperature": (1,)}),
    ],
)
@pytest.mark.parametrize("prefix", ["backbone.", ""])
def test_tensors_whose_part_in_the_answer_is_unknown_are_refused_by_name(opened, classes, shapes, prefix):
    import torch

    state = {prefix + key: value for key, value in network(classes=classes).state_dict().items()}
    with pytest.raises(UnsupportedModel, match=f"{next(iter(shapes))}.*ONNX"):
        opened(state | {key: torch.ones(shape) for key, shape in shapes.items()})


def test_what_lies_beside_the_state_dict_is_refused_or_noted(opened):
    import torch

    state = (module := network()).state_dict()
    with pytest.raises(UnsupportedModel, match=r"calibration\.weight"):
        opened({"model": state, "calibration": torch.nn.Linear(3, 3).state_dict()})
    extras = {"centres": torch.ones(3, 96), "best_acc": torch.tensor(0.9), "config": {"data": {"grayscale": True}}}
    assert_same(opened({"model": state, **extras}), module, "centres", "grayscale=True")


def test_a_wrapper_that_normalises_its_input(opened):
    import torch

    buffers = {"mean": torch.tensor([0.5, 0.4, 0.3]).view(1, 3, 1, 1), "std": torch.full((1, 3, 1, 1), 0.25)}
    checkpoint = opened(under("net", module := network()) | buffers)
    assert_same(checkpoint, module, "mean = [0.5, 0.4, 0.3]")
    assert checkpoint.recipe == {"mean": (0.5, 0.4, 0.3), "std": (0.25,) * 3}


def test_the_saved_architecture_is_compared_with_the_given_one(opened):
    state = (module := network(SHUFFLENET)).state_dict()
    with pytest.raises(UnsupportedModel, match="use --architecture torchvision:shufflenet_v2_x0_5"):
        opened({"arch": "shufflenet_v2_x0_5", "state_dict": state}, "torchvision:shufflenet_v2_x1_0")
    assert_same(opened({"arch": "squeezenet1_1", "state_dict": state}, SHUFFLENET), module, "squeezenet1_1")
    assert_same(opened({"arch": "ShuffleNet-V2-x0_5", "state_dict": state}, SHUFFLENET), module)
    assert_same(opened({"arch": "our_shufflenet", "state_dict": state}, SHUFFLENET), module, "our_shufflenet")
    with pytest.raises(UnsupportedModel, match="gp='max'"):
        opened({"args": Namespace(gp="max"), "state_dict": state}, SHUFFLENET)
    with pytest.raises(UnsupportedModel, match="global_pool='gem'"):
        opened({"args": Namespace(gp="gem"), "state_dict": network().state_dict()})


def test_timms_saved_tag_chooses_the_preprocessing(opened):
    import timm

    saved = {"arch": "resnet18.tv_in1k", "state_dict": timm.create_model("resnet18").state_dict()}
    assert timm.get_pretrained_cfg("resnet18").interpolation == "bicubic"
    assert opened(saved, "timm:resnet18").module.pretrained_cfg["interpolation"] == "bilinear"


def test_safetensors_metadata(tmp_path):
    from safetensors.torch import save_file

    from tripod_backends.engines.checkpoints import open_checkpoint

    metadata = {"format": "pt", "global_pool": "max", "img_size": "64", "classes": '["a", "b", "c"]'}
    save_file((module := network(global_pool="max")).state_dict(), tmp_path / "a.safetensors", metadata)
    assert_same(checkpoint := open_checkpoint(tmp_path / "a.safetensors", RESNET), module)
    assert (checkpoint.recipe, checkpoint.classes) == ({"size": (64, 64)}, [("classes", ["a", "b", "c"])])


@pytest.mark.parametrize(
    ("saved", "labels", "mention"),
    [
        ({"class_to_idx": {"2": np.int64(2), "10": np.int64(1), "1": np.int64(0)}}, ["1", "10", "2"], None),
        ({"idx_to_class": {0: 1, 1: 10, 2: 2}}, ["1", "10", "2"], None),
        ({"meta": {"dataset_meta": {"classes": ("a", "b", "c")}}}, ["a", "b", "c"], None),
        ({"class_to_idx": {"1": 0, "10": 1, "2": 2}, "cat_to_name": {1: "a", 2: "b", 10: "j"}}, ["a", "j", "b"], None),
        ({"classes": ["a", "b"], "labels": "labels.txt"}, None, "2 names for 3 outputs"),
        ({"class_to_idx": {"a": 0, "b": 1, "c": 2}, "classes": ["c", "b", "a"]}, ["a", "b", "c"], "in two ways"),
    ],
)
def test_saved_class_names_are_used_or_noted(opened, saved, labels, mention):
    from tripod.models.importers.checkpoint_hints import label_hints
    from tripod.models.importers.hints import hinted

    hints = label_hints(opened({"state_dict": network().state_dict(), **saved}).classes, 3, notes := [])
    assert hinted(hints, "labels")[0] == labels
    assert [mention in note for note in notes] == [True] * bool(mention)


def test_a_torchscript_files_unused_metadata_is_noted(tmp_path):
    from tripod.models.importers.torch_export import _script_hints

    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/constants.pkl", b"")
        archive.writestr("a/extra/config.txt", json.dumps({"names": {0: "cat", 1: "dog"}, "mean": [0.5]}))
    assert _script_hints(locate(str(tmp_path / "a.pt")), notes := []) == [("graph", {"labels": ["cat", "dog"]})]
    assert ["mean = '[0.5]'" in note for note in notes] == [True]


@pytest.mark.needs("onnxscript")
def test_an_import_serves_the_saved_recipe_and_names_folders_in_their_saved_order(tmp_path):
    import torch
    from PIL import Image
    from timm.data import create_transform, resolve_data_config

    from tests.support.pictures import photo
    from tripod.images.decode import decode
    from tripod.images.limits import DecodeLimits
    from tripod.models.importers.torch_export import import_torch
    from tripod_backends import Limits
    from tripod_backends.registry import adapter_class

    module = network(classes=12, global_pool="max")
    args = {"gp": "max", "img_size": 48, "mean": [0.3], "std": [0.4], "crop_pct": 0.75, "crop_mode": "squash"}
    saved = {"args": Namespace(**args, interpolation="bilinear", temperature=2.0), "state_dict": module.state_dict()}
    torch.save(saved | {"class_to_idx": {name: index for index, name in enumerate(FOLDERS)}}, tmp_path / "a.pth")
    (tmp_path / "names.json").write_text(json.dumps({number: f"flower {number}" for number in range(1, 13)}))
    source, settings = locate(str(tmp_path / "a.pth")), {"labels": str(tmp_path / "names.json")}
    metadata = import_torch(source, ImportOptions(architecture=RESNET), [], tmp_path)
    found = assemble("a", source, metadata, tmp_path / "model.onnx", [settings])
    assert found.labels == [f"flower {folder}" for folder in FOLDERS]
    assert "temperature=2.0" in found.notes[0]
    limits, picture = DecodeLimits(), photo("chelsea.png")
    pixels = np.frombuffer(decode(picture.read_bytes(), found.framing, limits, limits.memory_bytes), np.uint8)
    scores = adapter_class("cpu").open("cpu", Limits()).load(found.model).run(pixels.reshape(1, 48, 48, 3).copy())
    transform = create_transform(**resolve_data_config(vars(saved["args"]), model=module))
    with torch.no_grad():
        expected = module(transform(Image.open(picture).convert("RGB"))[None]).numpy()
    np.testing.assert_allclose(scores[:, :12], expected, atol=0.01 * np.abs(expected).max())
