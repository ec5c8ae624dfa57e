"""Rebuilds a fine-tuned network from a checkpoint and the name of its architecture.

Whatever the checkpoint holds that could change the answer is used, or is named in a note or a refusal.
"""

import difflib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tripod_backends.engines import checkpoint_arguments as stated
from tripod_backends.engines.checkpoint_files import CLASS_KEYS, SavedArguments, State, read_checkpoint
from tripod_backends.engines.checkpoint_weights import Weights, find_weights, is_training_only, layers_in
from tripod_backends.errors import UnsupportedModel, brief

_NAME_KEYS = ("arch", "model", "model_name", "architecture", "backbone")
_NORMALISER = re.compile(r"(?:\w*(?:norm|preprocess|transform)\w*\.|\d+\.)*(?:\w+_|_)?(?<!running_)(mean|std)")
_POSITIONS = ("pos_embed", "encoder.pos_embedding")
_IMAGENET_CLASSES = 1000
_EXPORT = "export the model to ONNX where its code is"


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """A rebuilt network, with what its file says about it.

    `recipe` has the preprocessing that the file states. `classes` has each list or mapping of class names with its
    key. `notes` name what was assumed, and what was left unused.
    """

    module: torch.nn.Module
    recipe: dict[str, Any]
    classes: list[tuple[str, Any]]
    notes: list[str]


class _Mismatch(UnsupportedModel):
    """The tensors do not fit the architecture."""


def module_from_checkpoint(path: Path, architecture: str) -> torch.nn.Module:
    return open_checkpoint(path, architecture).module


def open_checkpoint(path: Path, architecture: str) -> Checkpoint:
    library, _, name = architecture.partition(":")
    known = _known_names(library, architecture)
    if _untagged(name) not in known:
        nearest = difflib.get_close_matches(name, known, n=3, cutoff=0)
        raise UnsupportedModel(f"{library} has no classifier called {name!r}; the nearest are {', '.join(nearest)}")
    saved = read_checkpoint(path)
    names = [_without_hub(value) for _, value in SavedArguments(saved).all(*_NAME_KEYS) if isinstance(value, str)]
    trained_as = next((each for each in names if _untagged(each) in known), name)
    if _untagged(trained_as) == _untagged(name):
        # timm's tag, as in resnet50.a1_in1k, chooses the preprocessing.
        is_tagged = library == "timm" and "." not in name and _is_timm_tag(trained_as)
        checkpoint = _Rebuilder(path, library, trained_as if is_tagged else name, saved).checkpoint()
        if names and _letters(name) not in map(_letters, names):
            checkpoint.notes.append(
                f"its arguments name the network {names[0][:80]!r}, and {name} was built; check that they are the same"
            )
        return checkpoint
    # Siblings such as efficientnet_b0 and tf_efficientnet_b0 have the same tensors, and give different answers.
    try:
        _Rebuilder(path, library, _untagged(trained_as), saved).checkpoint()
    except _Mismatch:
        checkpoint = _Rebuilder(path, library, name, saved).checkpoint()
        checkpoint.notes.append(f"its arguments name {trained_as}, which its weights do not fit; {name} was built")
        return checkpoint
    raise UnsupportedModel(
        f"{path.name} says that it was trained as {trained_as}, not {name}; use --architecture {library}:{trained_as}"
    )


def _known_names(library: str, architecture: str) -> list[str]:
    names: list[str]
    if library == "torchvision":
        import torchvision

        names = torchvision.models.list_models(torchvision.models)
    elif library == "timm":
        import timm

        names = timm.list_models()
    else:
        raise UnsupportedModel(f"the architecture {architecture!r} should be like torchvision:resnet50 or timm:NAME")
    return names


def _untagged(name: str) -> str:
    return name.partition(".")[0]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", _untagged(name)).lower()


def _without_hub(name: str) -> str:
    return re.sub(r"^(hf[-_]hub:)?timm/", "", name)


def _is_timm_tag(name: str) -> bool:
    import timm

    return name in timm.list_pretrained(f"{_untagged(name)}.*")


class _Rebuilder:
    """Fits one checkpoint to one architecture."""

    def __init__(self, path: Path, library: str, name: str, saved: Any) -> None:
        self._path, self._library, self._name, self._saved = path, library, name, saved
        self._arguments = SavedArguments(saved)
        self._options = stated.network_options(self._arguments, library)
        self._notes: list[str] = []
        self._unused: list[str] = []

    def checkpoint(self) -> Checkpoint:
        if pooling := stated.foreign_pooling(self._arguments, self._library):
            raise UnsupportedModel(
                f"{self._path.name} was trained with timm's {pooling}, which torchvision's networks lack; "
                f"use --architecture timm:{self._name}"
            )
        # Two class counts show which tensors belong to the head, whatever it is called.
        probe = self._build(7)
        seven, eleven = probe.state_dict(), self._build(11).state_dict()
        head_keys = [key for key in seven if seven[key].shape != eleven[key].shape]
        weights = find_weights(self._saved, seven)
        if weights is None:
            raise UnsupportedModel(
                f"{self._path.name} holds no state_dict; save one with torch.save(model.state_dict(), ...)"
            )
        if weights.copies:
            self._notes.append(
                f"the checkpoint has several sets of weights; {_place(weights.prefix)} is served, and not "
                f"{_listed([*map(_place, weights.copies)])}. To serve another, save it in a file of its own"
            )
        self._rename_head(weights, seven, head_keys)
        if not (heads := [key for key in head_keys if key in weights.own and not is_training_only(key)]):
            others = [key for key in (*weights.own, *weights.beside) if key not in seven and not is_training_only(key)]
            raise self._mismatch([*others, *(key for key in seven if key not in weights.own)])
        size = self._settle_size(probe, weights.own)
        self._settle_pooling(seven, weights.own)
        classes = len(weights.own[heads[-1]])
        module = self._with_stem(classes, probe, weights.own)
        if recipe := _take_normaliser(weights):
            self._notes.append(
                f"the checkpoint's tensors hold mean = {list(recipe['mean'])} and std = {list(recipe['std'])}, which "
                "Tripod applies as preprocessing; settings that give range, mean, std or recipe must include them"
            )
        self._load(module, weights.own, head_keys)
        self._account_for_others(weights, classes, weights.own[heads[-1].rpartition(".")[0] + ".weight"].shape[1])
        recipe = stated.saved_recipe(self._arguments, size) | recipe
        if unused := stated.unused_arguments(self._arguments):
            self._notes.append(
                f"the checkpoint's arguments {', '.join(unused[:12])} were not used. If the answers depend on them, "
                f"say so in the model's settings file, or {_EXPORT}"
            )
        class_lists = [(key, value) for key, value in self._arguments.all(*CLASS_KEYS) if not isinstance(value, int)]
        return Checkpoint(module=module, recipe=recipe, classes=class_lists, notes=self._notes)

    def _build(self, classes: int, **more: Any) -> torch.nn.Module:
        module: torch.nn.Module
        options = self._options | more
        try:
            if self._library == "timm":
                import timm

                module = timm.create_model(self._name, num_classes=classes, **options)
            else:
                import torchvision

                if self._name in ("googlenet", "inception_v3"):
                    # Their pretrained weights, and so everything fine-tuned from them, expect this input transform.
                    options = {"transform_input": True, "init_weights": False} | options
                module = torchvision.models.get_model(self._name, num_classes=classes, **options)
        except (TypeError, ValueError, KeyError, AssertionError, NotImplementedError) as error:
            given = ", ".join(f"{key}={value!r}" for key, value in options.items())
            raise _Mismatch(
                f"{self._library} cannot build {self._name} as {self._path.name} describes it, with {given} "
                f"({brief(error, 150)}); check --architecture, or {_EXPORT}"
            ) from error
        return module

    def _rename_head(self, weights: Weights, expected: State, head_keys: list[str]) -> None:
        """Gives the architecture's name to a last layer that was saved under another.

        Fine-tuning often puts that layer in a `Sequential` behind a dropout, or beside a backbone that has no head.
        """
        own = weights.own
        heads = [key.removesuffix("weight") for key in head_keys if key.endswith(".weight")]
        heads = [head for head in heads if not is_training_only(head)]
        for head in [head for head in heads if f"{head}weight" not in own]:
            block = head.partition(".")[0] + "."
            inside = {key.rpartition(".")[0] + "." for key in own if key.startswith(block) and key not in expected}
            if len(inside) == 1:
                _move(own, layer := inside.pop(), own, head)
                self._notes.append(
                    f"{layer}weight was taken to be the head, with nothing but dropout around it. "
                    'If a sigmoid follows it, set activation = "sigmoid"'
                )
        if len(heads) != 1:
            return
        (head,) = heads
        spare = {key: tensor for key, tensor in own.items() if key not in expected}
        outside = [
            (state, layer, weight)
            for state, layers in ((own, spare), (weights.beside, weights.beside), (weights.apart, weights.apart))
            for layer, weight in layers_in(layers).items()
        ]
        if len(outside) != 1:
            return
        ((state, layer, weight),) = outside
        shape, replaced = expected[f"{head}weight"].shape, own.get(f"{head}weight")
        # A backbone may keep its ImageNet head unused, unless the new layer could as well be reading that head.
        is_free = replaced is None or len(replaced) == _IMAGENET_CLASSES != weight.shape[1]
        if is_free and weight[0].numel() == weight.shape[1] == shape[1:].numel():
            own.pop(f"{head}bias", None)
            _move(state, layer, own, head)
            own[f"{head}weight"] = weight.reshape(-1, *shape[1:])
            unused = "" if replaced is None else f", and the backbone's own {head}weight to be unused"
            self._notes.append(
                f"{layer}weight was taken to be the head, reading the backbone's pooled features{unused}. "
                f"If the model's code does anything else between them, {_EXPORT}"
            )

    def _settle_size(self, probe: torch.nn.Module, state: State) -> tuple[int, int] | None:
        """Finds the input's size in the arguments or in a transformer's positions, and builds the network for it."""
        widths = {weight.shape[1] for weight in layers_in(state).values() if weight.ndim == 2}
        size = stated.saved_size(self._arguments, widths - {224, 384})
        config, expected = getattr(probe, "pretrained_cfg", {}), probe.state_dict()
        usual = config["input_size"][-1] if config else getattr(probe, "image_size", 0)
        for key in _POSITIONS if not size and "img_size" not in self._options else ():
            if key in state and key in expected and state[key].ndim == expected[key].ndim == 3:
                grid = math.isqrt(expected[key].shape[1])
                patches = state[key].shape[1] - (expected[key].shape[1] - grid**2)
                if patches > 0 and patches != grid**2 and math.isqrt(patches) ** 2 == patches:
                    size = (usual * math.isqrt(patches) // grid,) * 2
        if size and config.get("fixed_input_size") and size != (usual, usual):
            self._options.setdefault("img_size", size[0] if size[0] == size[1] else size)
        elif size and not config and usual:
            self._options["image_size"] = size[0]
        return size

    def _settle_pooling(self, expected: State, state: State) -> None:
        """Turns on token pooling if the weights have `fc_norm`, timm's name for the last normalisation in that case."""
        if self._library == "timm" and "fc_norm.weight" in state and "fc_norm.weight" not in expected:
            self._options.setdefault("global_pool", "avg")
            self._notes.append("fc_norm.weight shows that the network pools its tokens, which was taken to be a mean")

    def _with_stem(self, classes: int, probe: torch.nn.Module, state: State) -> torch.nn.Module:
        """Builds the network with the input channels, and the bias, that its first convolution was saved with."""
        convolutions = (each for each in probe.named_modules() if isinstance(each[1], torch.nn.Conv2d))
        name, usual = next(convolutions, ("", None))
        if usual is None or (weight := state.get(f"{name}.weight")) is None or weight.ndim != 4:
            return self._build(classes)
        if (channels := 3 * weight.shape[1] // usual.weight.shape[1]) == 3:  # Some stems first stack their pixels.
            module = self._build(classes)
        elif channels != 1:
            raise _Mismatch(
                f"{name}.weight in {self._path.name} takes {channels} channels, and Tripod serves images of 1 or 3; "
                "check --architecture"
            )
        elif self._library == "timm":
            module = self._build(classes, in_chans=1)
        else:
            module = self._build(classes, **({"transform_input": False} if hasattr(probe, "transform_input") else {}))
            module.get_submodule(name).weight = torch.nn.Parameter(torch.zeros_like(usual.weight[:, :1]))
            self._notes.append(
                f"{name} was replaced by a layer for grey images, which was taken to have the usual stride "
                f"{usual.stride} and padding {usual.padding}. If it has others, {_EXPORT}"
            )
        if f"{name}.bias" in state and usual.bias is None:
            module.get_submodule(name).bias = torch.nn.Parameter(torch.zeros(usual.out_channels))
        return module

    def _load(self, module: torch.nn.Module, state: State, head_keys: list[str]) -> None:
        expected = module.state_dict()
        for key in [key for key in head_keys if key.endswith(".bias") and key not in state]:
            state[key] = torch.zeros_like(expected[key])  # The head was made with bias=False.
        fitting = {key: value for key, value in state.items() if key in expected and value.shape == expected[key].shape}
        # Older releases of the libraries saved buffers that the network now computes for itself.
        known = {*expected, *(key for key, _ in module.named_buffers())}
        missing = [key for key in expected if key not in fitting and not _is_optional(key)]
        spare = [key for key in state if key not in known and not is_training_only(key)]
        if missing or spare:
            raise self._mismatch(spare + missing)
        self._unused += [key for key in state if key not in known and state[key].ndim > 1 and not _is_optional(key)]
        module.load_state_dict(fitting, strict=False)

    def _account_for_others(self, weights: Weights, classes: int, features: int) -> None:
        """Refuses tensors outside the network that its answer may pass through, and notes the rest."""
        after = [
            f"{layer}weight"
            for layer, weight in layers_in(weights.apart).items()
            if weight.shape[1] in (classes, features)
        ]
        if outside := [key for key in weights.beside if not is_training_only(key)] + after:
            raise UnsupportedModel(
                f"{self._path.name} holds {_listed(outside)} outside its {self._name}, and a checkpoint does not say "
                f"how they are joined to it, or with which activation; {_EXPORT}. "
                "If they served only in training, save the state_dict of the network alone"
            )
        left = self._unused + [key for key, tensor in weights.beside.items() if tensor.ndim > 1]
        for key, tensor in weights.apart.items():
            # Lightning's callbacks keep their scores as tensors.
            if tensor.ndim > 1 or not (is_training_only(key) or key.startswith("callbacks.")):
                left.append(key)
        if left:
            self._notes.append(
                f"the checkpoint's tensors {_listed(left)} are no part of {self._name}, and were not used. "
                f"If the answers depend on them, {_EXPORT}"
            )

    def _mismatch(self, keys: list[str]) -> _Mismatch:
        return _Mismatch(
            f"{self._path.name} does not fit {self._library}:{self._name}: {len(keys)} tensors are missing, spare or "
            f"of another shape ({_listed(keys)}); check --architecture, or export a model with a custom head to ONNX"
        )


def _take_normaliser(weights: Weights) -> dict[str, Any]:
    """Removes the mean and the deviation of a wrapper that normalises its own input, and returns them as a recipe."""
    for state in (weights.beside, weights.own, weights.apart):
        keys = {
            found[1]: key for key in state if (found := _NORMALISER.fullmatch(key)) and state[key].numel() in (1, 3)
        }
        if len(keys) == 2:
            return {
                name: tuple(round(each, 6) for each in state.pop(key).flatten().tolist()) for name, key in keys.items()
            }
    return {}


def _is_optional(key: str) -> bool:
    """Returns whether a checkpoint may lack this tensor.

    Inception's auxiliary heads serve only in training, and fine-tuning drops them or leaves them at 1000 classes.
    """
    return key.lower().startswith("aux") or key.endswith("num_batches_tracked")


def _move(source: State, layer: str, target: State, name: str) -> None:
    for part in ("weight", "bias"):
        if layer + part in source:
            target[name + part] = source.pop(layer + part)


def _place(prefix: str) -> str:
    return prefix.rstrip(".") or "the outermost"


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
