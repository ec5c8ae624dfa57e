"""Interprets the arguments that a training script saved: how to build the network, and how to prepare its images."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tripod_backends.engines.checkpoint_files import CLASS_KEYS, SavedArguments

# For each library, the options of its constructors, with the names under which scripts save them.
_OPTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "timm": {
        "global_pool": ("gp", "global_pool"),
        "bn_eps": ("bn_eps",),
        "act_layer": ("act_layer",),
        "output_stride": ("output_stride",),
        "pad_type": ("pad_type",),
    },
    "torchvision": {
        "transform_input": ("transform_input",),
        "replace_stride_with_dilation": ("replace_stride_with_dilation",),
    },
}
# These would make timm read or fetch other weights, or are settled from the shapes.
_NEVER_PASSED = re.compile(r"pretrained.*|.*(path|dir)|model_name|device|dtype|scriptable|num_classes|in_chans")
_SIZE_KEYS = ("val_crop_size", "crop_size", "input_size", "img_size", "image_size", "imgsz", "resolution")
_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
_LARGEST_SIDE = 2047
_COULD_MATTER = re.compile(
    r"(?<![a-z])(gp|pool\w*|norm\w*|mean|std|crop|resize|(im|img|image|input)_?(size|sz|height|width)|resolution|act|"
    r"activation|gr[ae]y\w*|bgr|channel_order|temperature|threshold|transforms?|preprocess\w*|interpolation|stride|"
    r"dilation|class_map|test_pool)(?![a-z])",
    re.IGNORECASE,
)
_ONLY_IN_TRAINING = re.compile(r"(?<![a-z])(train\w*|lr|grad|clip|decay|loss|acc|aug\w*|fast|stop\w*)(?![a-z])")


def network_options(arguments: SavedArguments, library: str) -> dict[str, Any]:
    """Returns the keyword arguments with which the network was built, apart from classes, channels and size."""
    options = {name: arguments.take(*keys) for name, keys in _OPTIONS[library].items()}
    if library == "timm":
        if isinstance(pool := options["global_pool"], bool):  # As the scripts of MAE and its heirs save it.
            options["global_pool"] = "avg" if pool else None
        if arguments.take("bn_tf") and options["bn_eps"] is None:
            options["bn_eps"] = 1e-3
        if isinstance(extra := arguments.take("model_kwargs", "model_args"), Mapping):
            for key, value in extra.items():
                if not _NEVER_PASSED.fullmatch(str(key)):
                    options[key] = value
                    arguments.use(key, value)
    return {name: value for name, value in options.items() if value is not None}


def foreign_pooling(arguments: SavedArguments, library: str) -> str | None:
    """Returns the saved pooling, such as `gp='max'`, if the library cannot build its networks with it."""
    pools = arguments.all(*_OPTIONS["timm"]["global_pool"]) if library == "torchvision" else ()
    return next((f"{key}={value!r}" for key, value in pools if isinstance(value, str) and value != "avg"), None)


def saved_size(arguments: SavedArguments, layer_widths: set[int]) -> tuple[int, int] | None:
    """Returns the saved height and width of the network's input, or None.

    Some scripts use `input_size` for the width of the head's input, so a value among `layer_widths` is suspect.
    """

    def size(value: Any) -> tuple[int, int] | None:
        sides = [*value] if isinstance(value, list | tuple) else [value]
        if len(sides) == 3:
            sides = sides[1:] if sides[0] in (1, 3) else sides[:2]
        is_size = 0 < len(sides) < 3 and all(type(side) is int and 8 <= side <= _LARGEST_SIDE for side in sides)
        return (sides[0], sides[-1]) if is_size else None

    for key, value in arguments.all(*_SIZE_KEYS):
        if (found := size(value)) and not (key == "input_size" and type(value) is int and value in layer_widths):
            for other_key, other in arguments.all(*_SIZE_KEYS):
                if size(other) == found:
                    arguments.use(other_key, other)
            return found
    return None


def saved_recipe(arguments: SavedArguments, size: tuple[int, int] | None) -> dict[str, Any]:
    """Returns the preprocessing and the activation that the arguments state, as Tripod's model settings."""

    def first(accepts: Callable[[Any], bool], *keys: str) -> Any:
        key, value = next(((key, value) for key, value in arguments.all(*keys) if accepts(value)), ("", None))
        arguments.use(key, value)
        return value

    recipe: dict[str, Any] = {"size": size} if size else {}
    for name in ("mean", "std"):
        keys = (name, *(f"{start}_{name}" for start in ("image", "img", "norm", "normalize", "pixel")))
        if (value := first(partial(_is_per_channel, above=0 if name == "std" else -1), *keys)) is not None:
            recipe[name] = tuple(value) if isinstance(value, list | tuple) else (value,)
    if fraction := first(lambda value: _is_number(value) and 0.1 <= value <= 1, "crop_pct", "eval_crop_ratio"):
        recipe["crop_fraction"] = fraction
    elif size and (edge := first(lambda value: _is_number(value) and value > 0, "val_resize_size", "resize_size")):
        recipe["crop_fraction"] = min(2.0, max(0.1, min(size) / edge))
    if interpolation := first(lambda value: value in _FILTERS, "interpolation"):
        recipe["interpolation"] = interpolation
    if mode := first(lambda value: value in ("center", "squash", "border"), "crop_mode"):
        recipe["crop_mode"] = mode
    if any(value is True for _, value in arguments.all("multi_label", "multilabel")) or any(
        re.match(r"multi[_-]?label", str(value)) for _, value in arguments.all("task", "problem_type")
    ):
        recipe["activation"] = "sigmoid"
    return recipe


def unused_arguments(arguments: SavedArguments) -> list[str]:
    """Returns each saved argument that went unused although its name suggests that it changes the answer."""
    found = (
        f"{key}={value!r}"[:80]
        for key, value in arguments.unused()
        if key not in CLASS_KEYS and _COULD_MATTER.search(key) and not _ONLY_IN_TRAINING.search(key)
    )
    return list(dict.fromkeys(found))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_per_channel(value: Any, above: float) -> bool:
    values = value if isinstance(value, list | tuple) else [value]
    return len(values) in (1, 3) and all(_is_number(each) and each > above for each in values)
