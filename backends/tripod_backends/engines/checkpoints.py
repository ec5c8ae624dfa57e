"""Rebuilds a fine-tuned model from its state_dict and the name of its architecture."""

import argparse
import difflib
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch

from tripod_backends.errors import UnsupportedModel, brief

State = Mapping[str, torch.Tensor]

_SETTINGS = ("hyper_parameters", "hparams", "meta", "metadata", "config", "args")
_CLASS_KEYS = ("class_to_idx", "idx_to_class", "id2label", "classes", "class_names", "CLASSES", "labels", "names")
_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")


def module_from_checkpoint(path: Path, architecture: str) -> torch.nn.Module:
    build = _builder(architecture)
    state = _find_state(_read(path))
    if state is None:
        raise UnsupportedModel(f"{path.name} holds no state_dict; save one with torch.save(model.state_dict(), ...)")
    # Two class counts show which tensors belong to the head, whatever it is called.
    seven, eleven = build(7).state_dict(), build(11).state_dict()
    sized = [key for key in seven if seven[key].shape != eleven[key].shape]
    state = _with_plain_head(_without_prefix(state, seven), seven, sized)
    heads = [key for key in sized if key in state]
    if not heads:
        raise _mismatch(path, architecture, [key for key in seven if key not in state])
    module = build(state[heads[-1]].shape[0])
    expected = module.state_dict()
    needed = [key for key in expected if not key.endswith("num_batches_tracked") and not _auxiliary(key)]
    fitting = {key: value for key, value in state.items() if key in expected and value.shape == expected[key].shape}
    # Spare tensors inside the model's own blocks mean a deeper sibling, such as resnet34 read as resnet18.
    blocks = {key.split(".")[0] for key in needed}
    spare = [key for key in state if key not in expected and key.split(".")[0] in blocks]
    if wrong := [key for key in needed if key not in fitting] + spare:
        raise _mismatch(path, architecture, wrong)
    module.load_state_dict(fitting, strict=False)
    return module


def _with_plain_head(state: State, expected: State, head_keys: list[str]) -> State:
    """Fine-tuning often puts the last layer in a `Sequential` behind a dropout, which changes only its name."""
    renamed = dict(state)
    for key in [key for key in head_keys if key.endswith(".weight") and key not in state]:
        owner = key.partition(".")[0] + "."
        others = {name.rpartition(".")[0] for name in state if name.startswith(owner) and name not in expected}
        if len(others) == 1:
            (layer,) = others
            for name in [name for name in state if name.rpartition(".")[0] == layer]:
                renamed[key.removesuffix("weight") + name.rpartition(".")[2]] = renamed.pop(name)
    return renamed


def saved_classes(path: Path) -> Iterator[Any]:
    """The lists and mappings in a checkpoint whose keys say that they name the classes."""
    saved = _read(path)
    places = [saved, *(saved.get(key) for key in _SETTINGS)] if isinstance(saved, Mapping) else []
    for place in places:
        values = vars(place) if isinstance(place, argparse.Namespace) else place
        for value in map(values.get, _CLASS_KEYS) if isinstance(values, Mapping) else ():
            if isinstance(value, np.ndarray | list | tuple | Mapping):
                yield value if isinstance(value, Mapping) else [*value]


def _harmless() -> list[Any]:
    """What training scripts store beside the weights, and can be built without running anything."""
    numpy_makers: tuple[Any, Any] = np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]
    named = [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in numpy_makers for core in ("core", "_core")]
    types = {type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}
    return [argparse.Namespace, PosixPath, np.ndarray, np.dtype, *types, *named]


def _auxiliary(key: str) -> bool:
    """Inception's training-only heads, which fine-tuning usually drops or leaves at 1000 classes."""
    return key.lower().startswith("aux")


def _mismatch(path: Path, architecture: str, keys: list[str]) -> UnsupportedModel:
    return UnsupportedModel(
        f"{path.name} does not fit {architecture}: {len(keys)} tensors are missing, spare or of another shape "
        f"({', '.join(keys[:4])}); check --architecture, or export a model with a custom head to ONNX"
    )


def _builder(architecture: str) -> Callable[[int], torch.nn.Module]:
    library, _, name = architecture.partition(":")
    if library == "torchvision":
        import torchvision

        known, create = torchvision.models.list_models(torchvision.models), torchvision.models.get_model
        # Their pretrained weights, and so everything fine-tuned from them, expect this input transform.
        extra = {"transform_input": True, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    elif library == "timm":
        import timm

        known, create, extra = timm.list_models(), timm.create_model, {}
    else:
        raise UnsupportedModel(f"the architecture {architecture!r} should be like torchvision:resnet50 or timm:NAME")
    if name.partition(".")[0] not in known:
        nearest = difflib.get_close_matches(name, known, n=3, cutoff=0)
        raise UnsupportedModel(f"{library} has no classifier called {name!r}; the nearest are {', '.join(nearest)}")
    return lambda classes: create(name, num_classes=classes, **extra)


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":
            from safetensors.torch import load_file

            return load_file(path)
        file.seek(0)
        try:
            with torch.serialization.safe_globals(_harmless()):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UnsupportedModel(
                f"{path.name} holds Python objects, and unpickling them could run code; "
                "save only the weights with torch.save(model.state_dict(), ...), or export the model to ONNX"
            ) from error
        except (RuntimeError, EOFError) as error:
            raise UnsupportedModel(f"{path.name} is damaged or incomplete ({brief(error)}); copy it again") from error


def _find_state(saved: Any) -> State | None:
    if not isinstance(saved, Mapping):
        return None
    for key in _NESTS:
        if (nested := _find_state(saved.get(key))) is not None:
            return nested
    return {str(key): value for key, value in saved.items() if isinstance(value, torch.Tensor)} or None


def _without_prefix(state: State, expected: State) -> State:
    """Drops what DataParallel, Lightning or torch.compile put before every key."""
    first = next(iter(expected))
    prefixes = [key.removesuffix(first) for key in state if key == first or key.endswith(f".{first}")]
    prefix = max(prefixes, key=lambda start: sum(start + key in state for key in expected), default="")
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
