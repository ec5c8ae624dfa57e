"""Hints: the model settings that hub files, library defaults and ONNX metadata give."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tripod.models.importers.processor_defaults import DEFAULTS, completed, kind_of
from tripod.models.labels import from_structure, parse_labels
from tripod.models.recipe import PRESETS
from tripod_backends.toolkit import brief

Hints = list[tuple[str, dict[str, Any]]]

_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_ONNX_RANGES = {"nominalrange_0_255": (0, 255), "normalized_0_1": (0, 1), "normalized_1_1": (-1, 1)}
_LABEL_KEYS = ("names", "labels", "classes", "class_names", "id2label")
_PREPROCESSING_KEY = re.compile(r"(?<![a-z])(means?|stds?|normali[sz]\w*|preprocess\w*|transforms?)(?![a-z])")
# Ultralytics normalised its classifiers' images as ImageNet's until release 8.0.53, in March 2023.
_EARLY_ULTRALYTICS, _PLAIN_SINCE = re.compile(r"8\.0\.(\d{1,2})"), 53


def hub_hints(config: Mapping[str, Any], preprocessor: Mapping[str, Any], notes: list[str]) -> Hints:
    values = transformers_recipe(completed(preprocessor)) if preprocessor else {}
    if "pretrained_cfg" in config or "architecture" in config:
        described = {**config, **config.get("pretrained_cfg", {})}
        values = timm_recipe(described)
        if names := described.get("label_names"):
            names = from_structure(names)
            values["labels"] = [described.get("label_descriptions", {}).get(name, name) for name in names]
        elif config.get("num_classes") == 1000:  # timm itself takes these to be ImageNet's.
            values["labels"] = "imagenet"
        elif config.get("num_classes") == 0:
            values["activation"] = "none"
    if config.get("id2label"):
        try:
            values["labels"] = from_structure(config["id2label"])
        except ValueError as error:
            notes.append(f"id2label in config.json is not used, because {error}; name the classes with --labels")
    if activation := {"multi_label_classification": "sigmoid", "regression": "none"}.get(
        config.get("problem_type", "")
    ):
        values["activation"] = activation
    # What is read from the config of a processor that is not known may be wrong.
    is_known = not preprocessor or kind_of(preprocessor) in ("", *DEFAULTS)
    facts = {key: value for key, value in values.items() if is_known or key in ("labels", "activation")}
    return [(origin, each) for origin, each in (("guess", {} if is_known else values), ("hub file", facts)) if each]


def timm_recipe(config: Mapping[str, Any]) -> dict[str, Any]:
    if "input_size" not in config:
        return {}
    mean, mode = tuple(config.get("mean", (0.485, 0.456, 0.406))), config.get("crop_mode")
    return {
        **({"pad_colour": tuple(round(255 * each) for each in mean), "pad_last": True} if mode == "border" else {}),
        "channels": config["input_size"][0],
        "size": tuple(config["input_size"][1:]),
        "resize": {"squash": "squash", "border": "pad"}.get(mode or "", "crop"),
        "crop_fraction": min(1.0, config.get("crop_pct") or 0.875),
        "interpolation": config["interpolation"] if config.get("interpolation") in _PILLOW_FILTERS else "bicubic",
        "channel_order": "rgb",
        "range": (0, 1),
        "mean": mean,
        "std": tuple(config.get("std", (0.229, 0.224, 0.225))),
    }


def transformers_recipe(config: Mapping[str, Any]) -> dict[str, Any]:
    white = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    shift = 1 if config.get("rescale_offset") else 0
    values: dict[str, Any] = {
        "channel_order": "bgr" if config.get("do_flip_channel_order") else "rgb",
        "range": (-shift, round(white - shift, 6)),
        "interpolation": _PILLOW_FILTERS[config.get("resample", 2)],
        "round_offset": False,
        **_transformers_geometry(config),
    }
    if config.get("do_normalize", True) and config.get("image_mean") is not None:
        mean, std = (
            value if isinstance(value, list | tuple) else [value]
            for value in (config["image_mean"], config["image_std"])
        )
        # EfficientNet's processor divides by the deviation a second time.
        values |= {"mean": tuple(mean), "std": tuple(each**2 if config.get("include_top") else each for each in std)}
    return values


def _transformers_geometry(config: Mapping[str, Any]) -> dict[str, Any]:
    size, fraction = config.get("size"), config.get("crop_pct")
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    if not size:
        return {}
    edge = size.get("shortest_edge") if isinstance(size, Mapping) else size if isinstance(size, int) else None
    crop = _height_and_width(config["crop_size"]) if config.get("do_center_crop") and config.get("crop_size") else None
    if fraction and edge:
        # ConvNeXt's processor stops cropping from 384 up.
        whole = edge >= 384 and kind.startswith("ConvNext")
        return {
            "size": (edge, edge),
            "resize": "squash" if whole else "crop",
            "crop_fraction": 1 if whole else fraction,
        }
    if edge and (crop or isinstance(size, Mapping)):
        scaled = int(edge * 256 / 224) if kind.startswith("Levit") else edge
        crop = crop or (edge, edge)
        border = {"pad_colour": (0,)} if min(crop) > scaled else {}
        return {"size": crop, "resize": "crop", "crop_fraction": min(2.0, min(crop) / scaled), **border}
    whole_size = _height_and_width(size)
    crop = crop or whole_size
    return {"size": crop, "resize": "squash", "crop_fraction": min(1.0, crop[0] / whole_size[0])}


def _height_and_width(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def metadata_hints(metadata: Mapping[str, Any]) -> Hints:
    """Returns the hints in an ONNX model's metadata.

    Ultralytics puts the same metadata in its TorchScript and TensorFlow Lite files.
    """
    values: dict[str, Any] = {}
    lower = _as_text(metadata)
    if "ultralytics" in f"{lower.get('author')} {lower.get('description')}".lower() or lower.get("task") == "classify":
        values = {
            "resize": "crop",
            "crop_fraction": 1.0,
            "interpolation": "bilinear",
            "channel_order": "rgb",
            "range": (0, 1),
        }
        if (version := _EARLY_ULTRALYTICS.fullmatch(lower.get("version", ""))) and int(version[1]) < _PLAIN_SINCE:
            values |= {key: PRESETS["torchvision"][key] for key in ("mean", "std")}
        with suppress(KeyError, ValueError, TypeError, IndexError):
            values["size"] = _height_and_width(json.loads(lower["imgsz"]))
    if (pixel_format := lower.get("image.bitmappixelformat", "").lower()[:3]) in ("rgb", "bgr"):
        values["channel_order"] = pixel_format
    if pixel_range := _ONNX_RANGES.get(lower.get("image.nominalpixelrange", "").lower()):
        values["range"] = pixel_range
    for key in _LABEL_KEYS:
        with suppress(KeyError, ValueError):
            labels = parse_labels(lower[key], 0)
            values["labels"] = [part.strip() for part in labels[0].split(",")] if len(labels) == 1 else labels
    return [("graph", values)] if values else []


def unread_metadata(metadata: Mapping[str, Any]) -> list[str]:
    """Returns a note for each entry that could change the answer, but that `metadata_hints` cannot use."""
    notes, lower = [], _as_text(metadata)
    for key in (key for key in _LABEL_KEYS if key in lower):
        try:
            parse_labels(lower[key], 0)
        except ValueError as error:
            notes.append(f"the {key} in its metadata cannot be read ({brief(error, 200)}); give them with --labels")
    if listed := [f"{key[:40]} = {each[:80]!r}" for key, each in lower.items() if _PREPROCESSING_KEY.search(key)]:
        notes.append(
            f"its metadata has {', '.join(listed[:6])}, which follows no standard and is not used; "
            "check that range, mean and std in its settings say the same"
        )
    return notes


def _as_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    return {str(key).lower(): each if isinstance(each, str) else json.dumps(each) for key, each in metadata.items()}


def hinted(hints: Hints, key: str) -> tuple[Any, str]:
    """Returns the strongest hint for a setting, with its origin."""
    return next(((values[key], origin) for origin, values in reversed(hints) if key in values), (None, "guess"))


def without_scaling(hints: Hints) -> Hints:
    """Returns the hints without range, mean and std.

    A graph that scales its own input must not be given scaled pixels, whatever the files beside it say.
    """
    scaling = ("range", "mean", "std")
    return [(origin, {key: each for key, each in values.items() if key not in scaling}) for origin, values in hints]
