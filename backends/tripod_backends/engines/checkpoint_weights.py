"""Finds a network's weights among a checkpoint's tensors, and accounts for every other tensor."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tripod_backends.engines.checkpoint_files import State, tensors_in

# In order of preference. timm's loader and torchvision's evaluation both take the moving average if there is one.
_PLACES = (
    *("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "model_state", "net", "network"),
    "weights",
)
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")
_TRAINING_ONLY = re.compile(
    r"(?<![a-z])(aux\w*|loss\w*|criterion|metrics?|acc|accuracy|f1|epoch|step|best|rng|teacher|n_averaged|"
    r"num_batches_tracked|class_weights?|pos_weight|total_ops|total_params|initted)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Weights:
    """A checkpoint's tensors, sorted by how close they lie to the network that is served.

    `own` are under the network's prefix and have its key names. `beside` are in the same state_dict but outside the
    prefix, and `apart` are elsewhere in the file. `copies` are the prefixes of other sets of the same weights.
    """

    prefix: str
    own: State
    beside: State
    apart: State
    copies: list[str]


def find_weights(saved: Any, expected: Iterable[str]) -> Weights | None:
    """Finds a network's weights among a checkpoint's tensors, or returns None if there are no tensors.

    `expected` are the keys of the network's state_dict.
    """
    names = {_unwrapped(key): key for key in expected}
    places: dict[str, str] = {}
    tensors: State = {}
    for place, key, tensor in tensors_in(saved):
        name = _unwrapped(place + key)
        name = place + key if name in tensors else name
        places[name], tensors[name] = place, tensor
    if not tensors:
        return None
    first = next(iter(names))
    starts = [name.removesuffix(first) for name in tensors if name == first or name.endswith(f".{first}")]
    counts = {start: sum(start + name in tensors for name in names) for start in starts}
    # A copy may lack its head, or its batch counters.
    copies = [start for start, count in counts.items() if count >= 0.8 * max(counts.values())]
    prefix = min(copies, key=lambda start: _rank(start, counts[start], tensors), default="")
    home = places.get(prefix + first, "")
    others = [start for start in copies if start != prefix]
    other_places = {places[start + first] for start in others} - {home, ""}
    own: State = {}
    beside: State = {}
    apart: State = {}
    for name, tensor in tensors.items():
        owner = max((start for start in copies if name.startswith(start)), key=len, default=None)
        if places[name] in other_places or (owner in others and (owner or name in names)):
            continue
        if places[name] != home:
            apart[name] = tensor
        elif name.startswith(prefix):
            own[names.get(name.removeprefix(prefix), name.removeprefix(prefix))] = tensor
        else:
            beside[name.removeprefix(_unwrapped(home))] = tensor
    # A wrapper may hold the network's layers under a second name, as in `features = Sequential(*net.children())`.
    shared = {(tensor.data_ptr(), tensor.shape) for tensor in own.values()}
    beside = {key: tensor for key, tensor in beside.items() if (tensor.data_ptr(), tensor.shape) not in shared}
    return Weights(prefix=prefix, own=own, beside=beside, apart=apart, copies=others)


def _unwrapped(key: str) -> str:
    """Drops what DataParallel and torch.compile put into the keys of the module that they wrap."""
    return _WRAPPERS.sub("", key)


def _rank(prefix: str, count: int, tensors: Mapping[str, torch.Tensor]) -> tuple[bool, bool, int, bool, int]:
    place = prefix.partition(".")[0]
    averaged = tensors.get(f"{prefix}n_averaged")
    is_untrained = averaged is not None and not averaged.any()
    order = _PLACES.index(place) if place in _PLACES else len(_PLACES)
    return is_untrained, is_training_only(prefix) and "best" not in prefix, order, "ema" in prefix.lower(), -count


def is_training_only(key: str) -> bool:
    """Returns whether a tensor's name shows it to be a loss, a counter, a teacher or an auxiliary head."""
    return bool(_TRAINING_ONLY.search(key))


def layers_in(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the weight of each linear or convolutional layer that could affect an answer, by its prefix."""
    return {
        key.removesuffix("weight"): tensor
        for key, tensor in state.items()
        if key.rpartition(".")[2] == "weight" and tensor.ndim > 1 and not is_training_only(key)
    }
