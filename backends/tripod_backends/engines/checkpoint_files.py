"""Reads a training checkpoint without running any code in it, and lists the tensors and arguments that it holds."""

import argparse
import json
import pickle
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch

from tripod_backends.errors import UnsupportedModel, brief

State = dict[str, torch.Tensor]

_MOST_DEPTH = 4
_TRAINER_STATE = re.compile(r"optim|^opt$|sched|scaler|rng|random|^loops$|history", re.IGNORECASE)
_ARGUMENT_GROUP = re.compile(
    r"args|param|config|cfg|^opts?$|option|setting|meta|data|preproc|transform|norm", re.IGNORECASE
)
_TRAINING_GROUP = re.compile(r"optim|sched|aug|loss|metric|train_(transform|pipeline|dataloader)", re.IGNORECASE)
CLASS_KEYS = (
    *("class_to_idx", "idx_to_class", "id2label", "label2id", "classes", "class_names", "CLASSES", "labels"),
    *("label_names", "names", "categories", "cat_to_name"),
)


def read_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":
            return _read_safetensors(path)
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


def _read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import safe_open
    from safetensors.torch import load_file

    with safe_open(path, "pt") as file:
        metadata = dict(file.metadata() or {})
    for key, text in metadata.items():  # The format stores only text, so lists and numbers are written as JSON.
        with suppress(ValueError):
            metadata[key] = json.loads(text)
    return {**load_file(path), "metadata": metadata}


def _harmless() -> list[Any]:
    """Returns the types that training scripts store beside the weights, and that unpickle without running code."""
    numpy_makers: tuple[Any, Any] = np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]
    named = [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in numpy_makers for core in ("core", "_core")]
    types = {type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}
    paths = [
        (kind, f"{module}.{name}")
        for kind, name in ((PurePosixPath, "PosixPath"), (PureWindowsPath, "WindowsPath"))
        for module in ("pathlib", "pathlib._local")
    ]
    return [argparse.Namespace, np.ndarray, np.dtype, *types, *named, *paths]


def tensors_in(saved: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yields each tensor with the place of its mapping, such as `state_dict.`, and its key there.

    The state of optimisers, schedulers and random numbers is left out, since no answer depends on it.
    """
    if not isinstance(saved, Mapping) or "param_groups" in saved or depth > _MOST_DEPTH:
        return
    for key, value in saved.items():
        if isinstance(value, torch.Tensor):
            yield place, str(key), value
        elif not _TRAINER_STATE.search(str(key)):
            yield from tensors_in(value, f"{place}{key}.", depth + 1)


class SavedArguments:
    """The plain values that a checkpoint holds beside its weights. It remembers which of them were used."""

    def __init__(self, saved: Any) -> None:
        self._entries = list(_arguments_in(saved))
        self._used: list[tuple[str, str]] = []

    def all(self, *keys: str) -> Iterator[tuple[str, Any]]:
        """Yields the keys that have a value, with that value, in the order of `keys` and then outermost first."""
        return ((key, value) for key in keys for own, value in self._entries if own == key)

    def take(self, *keys: str) -> Any:
        """Returns the first value saved under any of the keys, or None, and counts it as used."""
        key, value = next(self.all(*keys), ("", None))
        self.use(key, value)
        return value

    def use(self, key: str, value: Any) -> None:
        self._used.append((key, repr(value)))

    def unused(self) -> Iterator[tuple[str, Any]]:
        return ((key, value) for key, value in self._entries if (key, repr(value)) not in self._used)


def _arguments_in(saved: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(saved, Mapping):
        return
    groups = deque([(saved, 0)])
    while groups:
        group, depth = groups.popleft()
        # The arguments of a run override timm's description of the pretrained weights.
        for key in sorted(group, key=lambda key: key == "pretrained_cfg"):
            value = _plain(group[key])
            if isinstance(value, Mapping) and key not in CLASS_KEYS:
                is_group = _ARGUMENT_GROUP.search(str(key)) or (depth and not str(key).startswith("train"))
                if is_group and depth < _MOST_DEPTH and not _TRAINING_GROUP.search(str(key)):
                    groups.append((value, depth + 1))
                if key not in ("model_kwargs", "model_args"):
                    continue
            if not isinstance(value, torch.Tensor) and value is not None and value != "":
                yield str(key), value


def _plain(value: Any) -> Any:
    if isinstance(value, argparse.Namespace):
        return vars(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
