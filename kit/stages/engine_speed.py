"""Tripod's engine beside plain torch at its best, in turns."""

import asyncio
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks.timing import ratio
from kit import contenders, networks, servers
from kit.checks import RECORDED, Check, Finding, NotRun
from tripod.supervisor.inventory import discover
from tripod_backends.cuda.variants import GRAPH_BENCHMARKED
from tripod_backends.tolerance import relative_difference, tolerance

_PEER = "plain torch"


def checks(run):
    for name, precision in [("resnet", "fp16"), ("resnet", "fp32"), ("vit", "fp16")]:
        lacking = servers.lacking_peer(run, precision) or networks.left_out(name, run.quick)
        yield Check(f"{name} at {precision}", partial(_measure, run, name, precision), lacking)
    yield Check("resnet on OpenCL beside cuDNN at fp32", partial(_beside_cudnn, run), run.problem)


def both_drivers(card, devices):
    """The card as CUDA and as OpenCL list it."""
    same = [each for each in devices if card.pci_address and each.pci_address == card.pci_address and not each.problem]
    found = {each.backend: each for each in [*reversed(same), card]}
    if not {"cuda", "opencl"} <= found.keys():
        raise NotRun(f"{card.name} is not offered by both CUDA and OpenCL")
    return found["cuda"], found["opencl"]


def _beside_cudnn(run):
    if run.backend == "cpu":
        raise NotRun("needs a card that both CUDA and OpenCL offer")
    cuda, opencl = both_drivers(servers.card(run), asyncio.run(discover(["cuda", "opencl"])).devices)
    return compare(run, "resnet", "fp32", "cuda", {"CUDA_VISIBLE_DEVICES": cuda.uuid}, {"Tripod": {"device": opencl}})


def _measure(run, name, precision):
    ways = {"Tripod": {}}
    if run.backend == "cuda":
        ways["Tripod with cudnn.benchmark"] = {"variant": GRAPH_BENCHMARKED.name}
    return compare(run, name, precision, run.backend, servers.only_card(run), ways)


def compare(run, name, precision, device, environment, ways):
    """Plain torch runs on `device`. `ways` has the options of each of Tripod's entrants."""
    on_card = device == "cuda"
    sizes, (rounds, seconds) = (
        (1, 16, 64) if on_card and not run.quick else (1, 8),
        (2, 0.05) if run.quick else (7, 0.3),
    )
    model = replace(networks.model(name, run.work, run.quick), precision=precision, max_batch=max(sizes))
    entrants = {label: ("Tripod", run, model, options) for label, options in ways.items()}
    entrants[_PEER] = "PlainTorch", run, model, {"device": device, "graphs": on_card}
    with ExitStack() as stack:
        pools, notes = {}, {}
        for label, entry in entrants.items():  # One at a time, since cuDNN times its algorithms as a model loads.
            start = partial(_set_environment, environment)
            pools[label] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start))
            notes[label] = pools[label].submit(contenders.enter, *entry).result()
        rows = [_at_size(pools, images, precision, rounds, seconds) for images in sizes]
    lines = [
        f"batch {row['images']}: "
        + ", ".join(f"{label} {row['images_per_second'][label]:.0f} images/s" for label in pools)
        + f", so {' and '.join(f'{each:.2f}' for each in row['over_plain_torch'].values())} times"
        for row in rows
    ]
    return Finding("; ".join([*lines, *notes[next(iter(ways))]]), {"batches": rows, "notes": notes}, RECORDED)


def _set_environment(values):
    os.environ.update(values)


def _at_size(pools, images, precision, rounds, seconds):
    found = {label: pool.submit(contenders.scores, images).result() for label, pool in pools.items()}
    for label, scores in found.items():
        difference = relative_difference(scores[:, : found[_PEER].shape[1]], found[_PEER])  # Features follow them.
        assert difference <= tolerance(precision), f"{label} differs from plain torch by {difference:.2g}"
    times = {label: [] for label in pools}
    for _ in range(rounds):
        for label, pool in pools.items():
            times[label].append(pool.submit(contenders.seconds_per_batch, images, seconds).result())
    return {
        "images": images,
        "images_per_second": {label: images / statistics.median(each) for label, each in times.items()},
        "over_plain_torch": {label: ratio(times[_PEER], each) for label, each in times.items() if label != _PEER},
    }
