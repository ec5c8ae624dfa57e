"""Chooses which variants of a model's layers to time on the real device, and remembers the winners."""

import hashlib
import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tripod_backends.errors import OutOfMemory, Unavailable, UnsupportedModel, brief
from tripod_backends.folders import cache_folder, write_whole
from tripod_backends.graph.lowering import Program
from tripod_backends.graph.steps import Conv, Step
from tripod_backends.model import Model
from tripod_backends.opencl.compiler import lower_model
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import Policy
from tripod_backends.opencl.sources import kernel_source
from tripod_backends.opencl.tiles import GroupTile
from tripod_backends.opencl.trials import LaunchTime, Trials
from tripod_backends.opencl.variants import LAST_RESORTS, Variant, is_product

_FORMAT = 2
_SOURCES = {
    "vector": ("product_vector", "product_sparse"),
    "tiled": ("product_tiled", "product_shuffled", "product_direct"),
}
_RUNS = 9
_MOST_VARIANTS = 20

_SECONDS_AT_LOAD = 10
_SHAPES_AT_LOAD = 8
_VARIANTS_AT_LOAD = 6
_RUNS_AT_LOAD = 5
# A layer shape with fewer multiply-adds than this takes a GPU less time than its launch does.
_LEAST_PRODUCTS = 1 << 23


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    """The result of tuning a model.

    `wrong` lists the variants whose output differed, which points to a driver fault.
    """

    layers: int
    changed: Mapping[str, str]
    wrong: list[str]
    before_seconds: float
    after_seconds: float
    path: Path


def winners_path(runtime: Runtime, policy: Policy) -> Path:
    device = runtime.device
    sources = [kernel_source(file) for file in (*_SOURCES[policy.family], "winograd")]
    key = [_FORMAT, device.name, device.driver_version, device.max_compute_units, policy.family, *sources]
    return cache_folder() / "tuning" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.json"


def read_winners(path: Path) -> dict[str, str]:
    """Reads the cached winners. A damaged file counts as empty, since the rules are always a safe choice."""
    try:
        return {str(key): str(value) for key, value in json.loads(path.read_text()).items()}
    except (OSError, ValueError, AttributeError):
        return {}


def time_launches(runtime: Runtime, model: Model, policy: Policy, batch: int) -> list[LaunchTime]:
    return Trials(runtime, model, lower_model(model), batch, _RUNS).measure(policy)[0]


def tune(runtime: Runtime, model: Model, policy: Policy, batch: int, progress: Callable[[int, int], None]) -> Tuning:
    """Tries every layer's likeliest variants, however long that takes."""
    program, rules = lower_model(model), replace(policy, tuned={})
    candidates = _candidates([step for step in program.steps if is_product(step)], rules, batch, _MOST_VARIANTS)
    found = Trials(runtime, model, program, batch, _RUNS).search(rules, candidates, progress, math.inf)
    path = winners_path(runtime, policy)
    _keep(path, {key: names[0] for key, names in candidates.items()} | found.changed)
    return Tuning(
        layers=len(candidates),
        changed=found.changed,
        wrong=found.wrong,
        before_seconds=found.before_seconds,
        after_seconds=found.after_seconds,
        path=path,
    )


def tune_at_load(
    runtime: Runtime, model: Model, program: Program, policy: Policy, max_items: int
) -> tuple[Policy, list[str]]:
    """Tries a few variants of the heaviest layers that have no winner yet. Gives the new policy, and notes."""
    seconds, path, notes = _load_seconds(), winners_path(runtime, policy), []
    for batch in policy.batches(max_items) if seconds else []:
        heaviest = [step for step in _heaviest(program, policy) if policy.key(step, batch) not in policy.tuned]
        if not (candidates := _candidates(heaviest, policy, batch, _VARIANTS_AT_LOAD)):
            continue
        started, winners = time.monotonic(), {key: names[0] for key, names in candidates.items()}
        try:
            # The rules' choices are kept first, so that a variant which takes the worker down is tried only once.
            _keep(path, winners)
            trials = Trials(runtime, model, program, batch, _RUNS_AT_LOAD)
            found = trials.search(policy, candidates, lambda done, rounds: None, seconds)
            _keep(path, winners := winners | found.changed)
        except (OSError, OutOfMemory, UnsupportedModel) as error:
            notes.append(f"kernels for batches of {batch} were not tuned ({brief(error, 200)}); run tripod tune")
        else:
            notes += [f"{each} gave wrong results and was left out; update the driver" for each in found.wrong]
            notes.append(
                f"tuned {len(candidates)} layer shapes for batches of {batch} in {time.monotonic() - started:.0f} s, "
                f"and changed {len(found.changed)}"
            )
        policy = replace(policy, tuned={**policy.tuned, **winners})
    return policy, notes


def _load_seconds() -> float:
    text = os.environ.get("TRIPOD_OPENCL_TUNE_SECONDS") or str(_SECONDS_AT_LOAD)
    with suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise Unavailable(f"TRIPOD_OPENCL_TUNE_SECONDS is {text!r}; set it to a number of seconds, or 0 for no tuning")


def _heaviest(program: Program, policy: Policy) -> list[Step]:
    """Returns one step for each of the layer shapes with the most work."""
    steps = {policy.key(step, 1): step for step in program.steps if is_product(step)}
    work: Counter[str] = Counter()
    for step in filter(is_product, program.steps):
        work[policy.key(step, 1)] += step.y.size * (step.weights[0].size if isinstance(step, Conv) else step.x.shape[2])
    return [steps[key] for key, products in work.most_common(_SHAPES_AT_LOAD) if products >= _LEAST_PRODUCTS]


def _candidates(steps: Sequence[Step], policy: Policy, batch: int, most: int) -> dict[str, list[str]]:
    """Lists each layer's variants to try: the rules' choice, the best of each other method, and then the rest."""
    candidates = {}
    for step in steps:
        first, *others = policy.allowed(step, batch)
        others = [variant for variant in others if variant.tile not in LAST_RESORTS]
        methods = {_method(first): first}
        for variant in others:
            methods.setdefault(_method(variant), variant)
        ordered = [*dict.fromkeys([*methods.values(), *others])]
        candidates[policy.key(step, batch)] = [str(variant) for variant in ordered[:most]]
    return candidates


def _method(variant: Variant) -> tuple[int, str]:
    """Returns the group in which a variant competes.

    Each kernel of the direct sum is a group, and each Winograd size is one.
    """
    return variant.winograd, variant.tile.kernel if isinstance(variant.tile, GroupTile) and not variant.winograd else ""


def _keep(path: Path, winners: Mapping[str, str]) -> None:
    write_whole(path, json.dumps({**read_winners(path), **winners}, indent=1).encode())
