"""Compiles every program of whole networks for five GPUs, and counts instructions. Needs no card, and times nothing."""

import argparse
import asyncio
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import vendors
from tests.support import architectures
from tripod_backends import host
from tripod_backends.opencl.compiler import lower_model
from tripod_backends.opencl.schedule import Policy, schedule
from tripod_backends.opencl.sources import build_options

MODELS = {"resnet-50": "microsoft/resnet-50", "mobilenet-v2": None, "vit-b-16": "google/vit-base-patch16-224"}
BATCH = 16
_HEAVY = 0.01


@dataclass(frozen=True)
class Summary:
    """Of one plan. Means are weighted by work. `fewest_groups` is over the layers with more than 1% of it."""

    programs: int
    registers: float
    most_registers: int
    spills: list[str]
    share: float
    waits: float
    fullness: float
    fewest_groups: int


def key(launch):
    return launch.file, *build_options(launch.defines)


def counted(target, launches, jobs=1):
    """The counts of each different program. Raises `Rejected` with the layer's name."""

    def count(launch):
        try:
            return target.compile(launch)[1]
        except vendors.Rejected as error:
            raise vendors.Rejected(f"{target} rejects {launch.kernel} of {launch.layer}: {error}") from error

    programs = {key(launch): launch for launch in launches}
    with ThreadPoolExecutor(jobs) as pool:
        return dict(zip(programs, pool.map(count, programs.values()), strict=True))


def work_groups(launch, batch):
    return -(-launch.work_items(batch) // launch.group_size)


def fewest_groups(launches, batch):
    layers = Counter()
    for launch in launches:
        layers[launch.layer] += launch.flops
    heavy = [launch for launch in launches if launch.flops and layers[launch.layer] > _HEAVY * layers.total()]
    # In a deep network of equal layers, none has that much.
    return min(work_groups(launch, batch) for launch in heavy or [each for each in launches if each.flops])


def summary(launches, counts, batch, units):
    def mean(figure):
        return sum(launch.flops * figure(launch) for launch in launches) / sum(launch.flops for launch in launches)

    def fullness(launch):
        """The share of the units' turns in which they have a work-group."""
        groups = work_groups(launch, batch)
        return groups / (groups + -groups % units)

    own = {key(launch): launch for launch in launches}
    return Summary(
        programs=len(own),
        registers=mean(lambda launch: counts[key(launch)].registers),
        most_registers=max(counts[each].registers for each in own),
        spills=[f"{launch.kernel} of {launch.layer}" for each, launch in own.items() if counts[each].spilled_bytes],
        share=mean(lambda launch: counts[key(launch)].share),
        waits=mean(lambda launch: counts[key(launch)].waits),
        fullness=mean(fullness),
        fewest_groups=fewest_groups(launches, batch),
    )


def summaries(target, program, image, jobs=1):
    """By batch size."""
    planned = schedule(program, Policy(traits=target.traits, family="tiled"), image, BATCH)
    counts, units = counted(target, planned.launches, jobs), target.traits.compute_units
    return {
        batch: summary(plan.launches, counts, batch, units)
        for batch, plan in zip((1, BATCH), planned.plans, strict=True)
    }


def _model(name):
    from tripod.models.prepare import prepare  # `tests/backends` uses this module, and must not need the service.

    with tempfile.TemporaryDirectory() as folder:
        source = MODELS.get(name, name) or architectures.scripted(
            architectures.timm_network("mobilenetv2_100"), Path(folder, "mobilenet.pt")
        )
        return asyncio.run(prepare("model", str(source))).model


def main():
    names = [target.architecture for target in vendors.TARGETS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"{', '.join(MODELS)}, or any model")
    parser.add_argument("--target", action="append", choices=names, help="only this; may be repeated")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "fp16"])
    parser.add_argument("--jobs", type=int, default=host.compute_threads(), help="compilers at a time")
    given = parser.parse_args()
    if reason := vendors.lacking():
        sys.exit(reason)
    print(
        "| Model | Target | Batch | Programs | Registers (most) | Spills | Multiply-adds | Waits | Full | Fewest groups |"
    )
    print("|---" * 10 + "|")
    faults = []
    for name in given.models:
        model = replace(_model(name), precision=given.precision)
        program = lower_model(model)
        for target in (each for each in vendors.TARGETS if each.architecture in (given.target or names)):
            try:
                found = summaries(target, program, model.input, given.jobs)
            except vendors.Rejected as error:
                faults.append(str(error))
                continue
            for batch, own in found.items():
                faults += [f"{target} spills in {each}" for each in own.spills]
                print(
                    f"| {name} | {target} | {batch} | {own.programs} | {own.registers:.0f} ({own.most_registers}) | {len(own.spills)} "
                    f"| {own.share:.0%} | {own.waits:.1f} | {own.fullness:.0%} | {own.fewest_groups} |",
                    flush=True,
                )
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
