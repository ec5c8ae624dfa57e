"""Turns what a training checkpoint says about its preprocessing and its classes into model settings."""

from collections.abc import Sequence
from typing import Any

from tripod.models.importers.hints import Hints, timm_recipe
from tripod.models.label_order import arrange
from tripod.models.labels import names_in
from tripod_backends.toolkit.torch_files import Checkpoint


def recipe_hints(checkpoint: Checkpoint, architecture: str) -> Hints:
    """Returns the preprocessing that a checkpoint states, with its architecture's own as the guess for the rest.

    Fine-tuning usually keeps the architecture's preprocessing.
    """
    library, _, name = architecture.partition(":")
    stated = dict(checkpoint.recipe)
    config = getattr(checkpoint.module, "pretrained_cfg", {})
    usual = timm_recipe(config) if library == "timm" else _torchvision_recipe(name)
    if mode := stated.pop("crop_mode", None):
        framed = timm_recipe({"input_size": (3, 0, 0), **config, "crop_mode": mode, "mean": (usual | stated)["mean"]})
        framing = {key: framed[key] for key in ("resize", "crop_fraction", "pad_colour", "pad_last") if key in framed}
        stated = framing | stated
    if max(stated.get("mean", (0,))) > 1:  # Such a mean is of pixels from 0 to 255.
        stated = {"range": (0, 255), **stated}
    return [("guess", usual), ("checkpoint", stated)]


def label_hints(saved: Sequence[tuple[str, Any]], outputs: int, notes: list[str]) -> Hints:
    """Returns the class names that a checkpoint holds, and adds to `notes` any list that goes unused.

    The first list that fits gives the order of the outputs. A later one replaces it if it is keyed by the first one's
    names.
    """
    found: list[list[str]] = []
    for key, value in saved:
        try:
            names = names_in(value, key)
            labels = arrange(names, found[:1], own_notes := list[str]())
        except ValueError as error:
            if not isinstance(value, str):  # Text is the path of a label file, which the user has to give.
                notes.append(f"the checkpoint's {key} was not used for labels, because {error}; give --labels")
            continue
        if len(labels) != outputs and (len(labels), outputs) != (2, 1):
            notes.append(f"the checkpoint's {key} has {len(labels)} names for {outputs} outputs, and was not used")
        elif labels in found or len(set(labels)) < 2:
            continue
        elif not found or (isinstance(names, dict) and set(found[0]) <= names.keys()):
            found.append(labels)
            notes += [] if len(found) > 1 else own_notes
        else:
            notes.append(
                f"the checkpoint names its classes in two ways; {found[-1][:3]} was used, and not its {key}, "
                f"{labels[:3]}. To choose, give --labels"
            )
    return [("checkpoint", {"labels": labels}) for labels in found]


def _torchvision_recipe(name: str) -> dict[str, Any]:
    import torchvision

    transform = next(iter(torchvision.models.get_model_weights(name))).transforms()
    side = transform.crop_size[0]
    return {
        "size": (side, side),
        "crop_fraction": min(1.0, side / transform.resize_size[0]),
        "interpolation": transform.interpolation.value,
        "mean": tuple(transform.mean),
        "std": tuple(transform.std),
    }
