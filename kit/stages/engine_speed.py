"""Tripod's engine beside plain torch at its best, in turns."""

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks.timing import ratio
from kit import contenders, networks, servers
from kit.checks import RECORDED, Check, Finding
from tripod_backends.tolerance import relative_difference, tolerance

_PEER = "plain torch"


def checks(run):
    for name, precision in [("resnet", "fp16"), ("resnet", "fp32"), ("vit", "fp16")]:
        lacking = servers.lacking_peer(run, precision) or networks.left_out(name, run.quick)
        yield Check(f"{name} at {precision}", partial(_measure, run, name, precision), lacking)


def _measure(run, name, precision):
    device, on_card = run.backend, run.backend == "cuda"
    sizes, (rounds, seconds) = (
        (1, 16, 64) if on_card and not run.quick else (1, 8),
        (2, 0.05) if run.quick else (7, 0.3),
    )
    model = replace(networks.model(name, run.work, run.quick), precision=precision, max_batch=max(sizes))
    entrants = {
        "Tripod": ("Tripod", run, model, {}),
        _PEER: ("PlainTorch", run, model, {"device": device, "graphs": on_card}),
    }
    if on_card:
        entrants["Tripod with cudnn.benchmark"] = "Tripod", run, model, {"search": True}
    with ExitStack() as stack:
        pools, notes = {}, {}
        for label, entry in entrants.items():  # One at a time, since Tripod times its engines as it loads.
            start = partial(_set_environment, servers.only_card(run))
            pools[label] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start))
            notes[label] = pools[label].submit(contenders.enter, *entry).result()
        rows = [_at_size(pools, images, precision, rounds, seconds) for images in sizes]
    lines = [
        f"batch {row['images']}: "
        + ", ".join(f"{label} {row['images_per_second'][label]:.0f} images/s" for label in pools)
        + f", so {row['over_plain_torch']['Tripod']:.2f} times"
        for row in rows
    ]
    return Finding("; ".join([*lines, *notes["Tripod"]]), {"batches": rows, "notes": notes}, RECORDED)


def _set_environment(values):
    os.environ.update(values)


def _at_size(pools, images, precision, rounds, seconds):
    found = {label: pool.submit(contenders.scores, images).result() for label, pool in pools.items()}
    for label, scores in found.items():
        difference = relative_difference(scores, found[_PEER])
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
