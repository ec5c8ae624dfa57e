"""Rebuilds a fine-tuned model from its state_dict and the name of its architecture."""

import difflib
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from tripod_backends.errors import UnsupportedModel, brief

State = Mapping[str, torch.Tensor]

_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")


def module_from_checkpoint(path: Path, architecture: str) -> torch.nn.Module:
    build = _builder(architecture)
    state = _find_state(_read(path))
    if state is None:
        raise UnsupportedModel(f"{path.name} holds no state_dict; save one with torch.save(model.state_dict(), ...)")
    # Two class counts show which tensors belong to the head, whatever it is called.
    seven, eleven = build(7).state_dict(), build(11).state_dict()
    state = _without_prefix(state, seven)
    heads = [key for key in seven if seven[key].shape != eleven[key].shape and key in state]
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
            import argparse

            # Training scripts commonly store their parsed flags beside the weights.
            with torch.serialization.safe_globals([argparse.Namespace]):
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
