"""Times the variants of a model's layers on the real device, and remembers the winners."""

import hashlib
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tripod_backends.errors import OutOfMemory, UnsupportedModel
from tripod_backends.folders import cache_folder
from tripod_backends.graph.ir import Array
from tripod_backends.graph.lowering import Program
from tripod_backends.model import Model
from tripod_backends.opencl.compiler import compile_program, lower_model, sample_for
from tripod_backends.opencl.runtime import Runtime, kernel_source
from tripod_backends.opencl.schedule import SMALLEST_TILE, Policy
from tripod_backends.opencl.variants import is_product, signature, variants_for

_FORMAT = 1
_RUNS = 9
# A variant must beat the rule's choice by more than timing noise would.
_MARGIN = 0.95


@dataclass(frozen=True, slots=True, kw_only=True)
class LaunchTime:
    layer: str
    signature: str
    kernel: str
    variant: str
    seconds: float
    flops: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    """`wrong` lists the variants whose output differed, which points to a driver fault."""

    layers: int
    changed: Mapping[str, str]
    wrong: list[str]
    before_seconds: float
    after_seconds: float
    path: Path


def winners_path(runtime: Runtime, policy: Policy) -> Path:
    device = runtime.device
    sources = map(kernel_source, ("product_vector", "product_sparse", "product_tiled", "winograd"))
    key = [_FORMAT, device.name, device.driver_version, device.max_compute_units, policy.family, *sources]
    return cache_folder() / "tuning" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.json"


def read_winners(path: Path) -> dict[str, str]:
    """A damaged file counts as none: the rules are always a safe choice."""
    try:
        return {str(key): str(value) for key, value in json.loads(path.read_text()).items()}
    except (OSError, ValueError, AttributeError):
        return {}


def time_launches(runtime: Runtime, model: Model, policy: Policy, batch: int) -> list[LaunchTime]:
    return _measure(runtime, model, lower_model(model), policy, batch)[0]


def _measure(
    runtime: Runtime, model: Model, program: Program, policy: Policy, batch: int
) -> tuple[list[LaunchTime], Array]:
    """Layers are timed inside the whole network. Alone, their weights would stay in the cache and flatter them."""
    compiled = compile_program(runtime, model.name, program, policy, max_items=batch, image=model.input)
    executable, planned = compiled.executable, compiled.schedule
    try:
        items = executable.max_items
        data = sample_for(program, model.input, items)
        runs = [executable.profile(data, items) for _ in range(_RUNS)]
        output = executable.run(data, items)[0]
    finally:
        executable.close()
    times = [
        LaunchTime(
            layer=launch.layer,
            signature=choice.signature if choice else "",
            kernel=launch.kernel,
            variant=str(choice.variant) if choice else "",
            seconds=statistics.median(seconds) / items,
            flops=launch.flops,
        )
        for launch, choice, *seconds in zip(planned.launches, planned.choices, *runs, strict=True)
    ]
    return times, output


def tune(runtime: Runtime, model: Model, policy: Policy, batch: int, progress: Callable[[int, int], None]) -> Tuning:
    """Round n runs every layer's n-th variant at once."""
    program, rules = lower_model(model), replace(policy, tuned={})
    candidates = {
        signature(step): [str(v) for v in variants_for(step, policy.traits, policy.family) if v.tile != SMALLEST_TILE]
        for step in program.steps
        if is_product(step)
    }
    rounds = max(map(len, candidates.values()), default=1)
    progress(0, rounds + 1)
    first, expected = _measure(runtime, model, program, rules, batch)
    best = {key: (seconds * _MARGIN, "") for (key, _), seconds in _totals(first).items()}
    wrong: list[str] = []

    def attempt(trial: dict[str, str]) -> None:
        try:
            times, output = _measure(runtime, model, program, replace(rules, tuned=trial), batch)
        except (OutOfMemory, UnsupportedModel):
            return
        if np.abs(output - expected).max() <= 1e-3 * np.abs(expected).max():
            for (key, variant), seconds in _totals(times).items():
                if trial.get(key) == variant:
                    best[key] = min(best[key], (seconds, variant))
        elif len(trial) == 1:
            wrong.extend(f"{variant} on {key}" for key, variant in trial.items())
        else:  # Halve the round to find whose fault it is.
            attempt(dict(list(trial.items())[::2]))
            attempt(dict(list(trial.items())[1::2]))

    for index in range(1, rounds):
        progress(index, rounds + 1)
        attempt({key: names[index] for key, names in candidates.items() if index < len(names)})
    progress(rounds, rounds + 1)
    changed = {key: variant for key, (_, variant) in best.items() if variant}
    # The machine's speed drifts over the rounds, so the winners have to prove themselves in turns with the rules.
    turns = [
        sum(time.seconds for time in _measure(runtime, model, program, own, batch)[0])
        for own in (rules, replace(rules, tuned=changed)) * 2
    ]
    before_seconds, after_seconds = min(turns[::2]), min(turns[1::2])
    if after_seconds >= before_seconds or not changed:
        changed, after_seconds = {}, before_seconds
    path = winners_path(runtime, policy)
    _write(path, {key: value for key, value in read_winners(path).items() if key not in candidates} | changed)
    progress(rounds + 1, rounds + 1)
    return Tuning(
        layers=len(candidates),
        changed=changed,
        wrong=wrong,
        before_seconds=before_seconds,
        after_seconds=after_seconds,
        path=path,
    )


def _totals(times: list[LaunchTime]) -> dict[tuple[str, str], float]:
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for time in times:
        if time.signature:
            totals[time.signature, time.variant] += time.seconds
    return totals


def _write(path: Path, winners: Mapping[str, str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(winners, indent=1))
    partial.replace(path)
