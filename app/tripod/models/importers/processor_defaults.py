"""What each of transformers' image processors does where its config is silent, for hosts that lack the library."""

from collections.abc import Mapping
from typing import Any

_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_BILINEAR, _BICUBIC = {"resample": 2}, {"resample": 3}


def _squash(side: int) -> dict[str, Any]:
    return {"size": {"height": side, "width": side}}


def _crop(edge: int, side: int) -> dict[str, Any]:
    return {"size": {"shortest_edge": edge}, "do_center_crop": True, "crop_size": side}


DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": _HALF | _BICUBIC | _squash(224) | {"crop_size": 224},
    "Bit": _CLIP | _BICUBIC | _crop(224, 224),
    "CLIP": _CLIP | _BICUBIC | _crop(224, 224),
    "ConvNext": _HALF | _BICUBIC | {"size": {"shortest_edge": 384}, "crop_pct": 0.875},
    "DeiT": _HALF | _BICUBIC | _crop(256, 224) | _squash(256),
    "EfficientNet": _HALF | _BICUBIC | _squash(346) | {"crop_size": 289, "include_top": True},
    "Levit": _IMAGENET | _BICUBIC | _crop(224, 224),
    "MobileNetV1": _HALF | _BILINEAR | _crop(256, 224),
    "MobileNetV2": _HALF | _BILINEAR | _crop(256, 224),
    "MobileViT": _BICUBIC | _crop(224, 256) | {"do_flip_channel_order": True},
    "PoolFormer": _IMAGENET | _BICUBIC | _crop(224, 224) | {"crop_pct": 0.9},
    "Pvt": _IMAGENET | _BICUBIC | _squash(224),
    "Segformer": _IMAGENET | _BILINEAR | _squash(512),
    "Siglip": _HALF | _BICUBIC | _squash(224),
    "ViT": _HALF | _BILINEAR | _squash(224),
}


def kind_of(config: Mapping[str, Any]) -> str:
    name = str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
    return name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]


def completed(config: Mapping[str, Any]) -> dict[str, Any]:
    kind = kind_of(config)
    values = DEFAULTS.get(kind, {}) | {key: value for key, value in config.items() if value is not None}
    # A bare number is the shorter edge for the processors that resize by that.
    if isinstance(values.get("size"), int) and kind in DEFAULTS:
        is_edge = "shortest_edge" in DEFAULTS[kind]["size"]
        values["size"] = {"shortest_edge": values["size"]} if is_edge else _squash(values["size"])["size"]
    return values | ({"do_normalize": False} if kind == "MobileViT" else {})
