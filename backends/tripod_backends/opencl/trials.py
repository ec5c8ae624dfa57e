"""Times variants inside a whole network, and checks their output. Alone, a layer's weights would stay in the cache."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tripod_backends.errors import OutOfMemory, UnsupportedModel
from tripod_backends.graph.ir import Array
from tripod_backends.graph.lowering import Program
from tripod_backends.model import Model
from tripod_backends.opencl.compiler import compile_program, sample_for
from tripod_backends.opencl.executable import Executable
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import Policy
from tripod_backends.tolerance import differs, tolerance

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
class Found:
    """The result of a search: the variants that beat the rules' choice, and those whose output differed."""

    changed: dict[str, str]
    wrong: list[str]
    before_seconds: float
    after_seconds: float


@dataclass(frozen=True, slots=True)
class Trials:
    """Times the variants of one model at one batch size. Each time is the median of `runs` runs."""

    runtime: Runtime
    model: Model
    program: Program
    batch: int
    runs: int

    def measure(self, policy: Policy) -> tuple[list[LaunchTime], Array]:
        model, program = self.model, self.program
        compiled = compile_program(self.runtime, model.name, program, policy, max_items=self.batch, image=model.input)
        executable, plan = compiled.executable, compiled.schedule.plans[-1]
        assert isinstance(executable, Executable)  # Only separate launches can be timed apart.
        try:
            items = executable.max_items
            # Memory can make the batch differ between trials, so every item is the same.
            data = np.concatenate([sample_for(program, model.input, 1)] * items)
            runs = [executable.profile(data, items) for _ in range(self.runs)]
            output = executable.run(data, items)[[0, -1]]
        finally:
            executable.close()
        times = [
            LaunchTime(
                layer=launch.layer,
                signature=choice.key if choice else "",
                kernel=launch.kernel,
                variant=str(choice.variant) if choice else "",
                seconds=statistics.median(seconds) / items,
                flops=launch.flops,
            )
            for launch, choice, *seconds in zip(plan.launches, plan.choices, *runs, strict=True)
        ]
        return times, output

    def search(
        self,
        rules: Policy,
        candidates: Mapping[str, Sequence[str]],
        progress: Callable[[int, int], None],
        seconds: float,
    ) -> Found:
        """Finds each layer's fastest variant.

        Round n runs every layer's n-th variant at once, and no round begins later than `seconds` after the round of the
        rules' own choice.
        """
        rounds = max(map(len, candidates.values()), default=1)
        progress(0, rounds + 1)
        first, expected = self.measure(rules)
        deadline = time.monotonic() + seconds
        allowed = tolerance(self.model.precision, quantised=self.model.quantised)
        best = {key: (total * _MARGIN, "") for (key, _), total in _totals(first).items()}
        wrong: list[str] = []

        def attempt(trial: dict[str, str]) -> None:
            if time.monotonic() > deadline:
                return
            try:
                times, output = self.measure(_with(rules, trial))
            except (OutOfMemory, UnsupportedModel):
                return
            if not differs(output, expected, allowed):
                for (key, variant), total in _totals(times).items():
                    if trial.get(key) == variant and key in best:
                        best[key] = min(best[key], (total, variant))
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
        before_seconds = after_seconds = _total(first)
        if changed:
            # The machine's speed drifts over the rounds, so the winners must prove themselves in turns with the rules.
            turns = [_total(self.measure(own)[0]) for own in (rules, _with(rules, changed)) * 2]
            before_seconds, after_seconds = min(turns[::2]), min(turns[1::2])
        if after_seconds >= before_seconds:
            changed, after_seconds = {}, before_seconds
        progress(rounds + 1, rounds + 1)
        return Found(changed=changed, wrong=wrong, before_seconds=before_seconds, after_seconds=after_seconds)


def _with(policy: Policy, variants: Mapping[str, str]) -> Policy:
    return replace(policy, tuned={**policy.tuned, **variants})


def _total(times: list[LaunchTime]) -> float:
    return sum(each.seconds for each in times)


def _totals(times: list[LaunchTime]) -> dict[tuple[str, str], float]:
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for each in times:
        if each.signature:
            totals[each.signature, each.variant] += each.seconds
    return totals
