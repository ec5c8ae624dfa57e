"""Saves a small model with random weights for each classifier family of transformers and timm."""

import re

import timm
import torch
import transformers
from timm.models._hub import save_for_hf
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
)

from tripod.models.importers.entry import Importer
from tripod.models.metadata import ImportOptions
from tripod.models.prepare import assemble
from tripod.models.sources import locate

SMALL_FIRST = re.findall(r"\S+", "test zepto atto femto pico nano xxs xs _t$ tiny _ti mini 025 050 b0 18 small base")
FEW = {"num_hidden_layers": 1, "n_layer": 1, "num_self_attends_per_block": 1}
OPTIONS = {
    "mobilevitv2": {"processor": {"size": {"shortest_edge": 288}}},
    "shieldgemma2": {"config": {"text_config": {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1}}},
    "donut-swin": {"processor": {"size": {"height": 224, "width": 224}}},
    "efficientnet": {
        "config": {"width_coefficient": 1.0, "depth_coefficient": 0.3, "hidden_dim": 1280, "image_size": 346}
    },
    **{family: {"config": {"num_hidden_layers": 1}} for family in ("beit", "dinov2", "dinov2_with_registers")},
    "perceiver": {"config": {"image_size": 224, "d_model": 512, "num_latents": 8}},
    "pvt_v2": {"config": {"image_size": 224}},
    "segformer": {"processor": {"size": {"height": 128, "width": 128}}},
}
SMALLER = {
    **{family: {"depth": 1} for family in ("deepseek_vit", "gemma4_vit", "qwen3_vit")},
    **{family: {} for family in ("hieradet_sam2", "mobilenetv5")},
    "vision_transformer_sam": {"depth": 1, "img_size": 224},
}
REFUSED = {
    "dinat": "dinat model.*natten",
    "donut-swin": "donut-swin resizes, crops or pads as no recipe does",
    "imagegpt": "imagegpt gives no image of pixels",
    "perceiver": "perceiver resizes, crops or pads as no recipe does.*set `resize`",
    "pp_lcnet": "pp_lcnet resizes, crops or pads as no recipe does",
    "shieldgemma2": "shieldgemma2 model, and it fails",
    "siglip2": "siglip2 gives .* no image of pixels",
    "textnet": "textnet gives images of a size that changes",
}


def imported(folder):
    source = locate(str(folder))
    (folder / "made").mkdir()
    return assemble(
        "model", source, Importer().run(source, ImportOptions(), folder / "made"), folder / "made/model.onnx", []
    )


def save_transformers(family, folder):
    torch.manual_seed(0)
    options, names = OPTIONS.get(family, {}), IMAGE_PROCESSOR_MAPPING_NAMES.get(family) or {"": "BitImageProcessor"}
    if family == "timm_wrapper":
        own = timm.get_pretrained_cfg("test_resnet").to_dict()
        config = transformers.TimmWrapperConfig(architecture="test_resnet", pretrained_cfg=own, num_labels=7)
        processor = transformers.TimmWrapperImageProcessor(pretrained_cfg=own)
    else:
        config = transformers.AutoConfig.for_model(family, num_labels=7, **options.get("config", {}))
        processor = getattr(transformers, next(iter(names.values())))(**options.get("processor", {}))
    for part in filter(None, (config, getattr(config, "vision_config", None), getattr(config, "text_config", None))):
        for key in FEW.keys() & vars(part) if not hasattr(part, "depths") else ():
            setattr(part, key, FEW[key])
    # DiNAT needs a package that is not installed, so it is given another's weights, which are never read.
    own = transformers.ViTConfig(num_hidden_layers=1) if family == "dinat" else config
    module = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(own)]
    module = (module[0] if isinstance(module, tuple) else module)(own).eval()
    module.save_pretrained(folder)
    if own is not config:
        config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0], lambda x: module(x).logits


def save_timm(family, folder):
    names = timm.list_models(module=family, pretrained=True) or timm.list_models(module=family)
    name = min(names, key=lambda name: [not re.search(word, name.partition(".")[0]) for word in SMALL_FIRST])
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=7, **(options := SMALLER.get(family, {}))).eval()
    if family in SMALLER:
        module.pretrained_cfg["input_size"] = (3, 224, 224) if family != "deepseek_vit" else (3, 210, 210)
    save_for_hf(module, folder, model_args=options, safe_serialization=family != "coat")
    return timm.data.create_transform(**timm.data.resolve_model_data_config(module)), module
