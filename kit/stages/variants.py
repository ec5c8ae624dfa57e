"""The variants that cost a build or a search: the compiled graph, and cudnn.benchmark."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

from kit import networks, servers
from kit.checks import Check, Finding
from kit.stages.engine_speed import compare
from tripod_backends import Limits
from tripod_backends.cuda import sizing
from tripod_backends.cuda.variants import COMPILED, GRAPH, GRAPH_BENCHMARKED
from tripod_backends.registry import adapter_class
from tripod_backends.tolerance import relative_difference, tolerance

_PRECISION = "fp16"


def checks(run):
    for variant in (GRAPH_BENCHMARKED, COMPILED):
        yield Check(f"resnet at {_PRECISION} on {variant.name}", partial(_beside, run, variant), run.unless_cuda)
    ways = {variant.name: {"variant": variant.name} for variant in (GRAPH, GRAPH_BENCHMARKED, COMPILED)}
    yield Check(
        f"the speed of each at {_PRECISION}",
        lambda: compare(run, "resnet", _PRECISION, "cuda", servers.only_card(run), ways),
        run.unless_cuda,
    )


@cache
def _adapter(run):
    return adapter_class(run.backend).open(run.device, Limits(share=0.25))


def _beside(run, variant):
    """Loads the variant on a thread of its own while the plain graph answers, as the worker does."""
    model = networks.model("resnet", run.work, run.quick)
    model = replace(model, precision=_PRECISION, max_batch=8 if run.quick else 64)
    adapter, batches = _adapter(run), [model.input.sample(images) for images in sizing.buckets(model.max_batch)]
    with closing(adapter.load(replace(model, variant=GRAPH.name))) as plain, ThreadPoolExecutor(1) as thread:
        expected, started = [plain.run(pixels) for pixels in batches], time.monotonic()
        loading, answers, longest_seconds = thread.submit(adapter.load, replace(model, variant=variant.name)), 0, 0
        while not loading.done():
            asked = time.monotonic()
            assert relative_difference(plain.run(batches[0]), expected[0]) <= tolerance(), "the load spoilt an answer"
            answers, longest_seconds = answers + 1, max(longest_seconds, time.monotonic() - asked)
            time.sleep(0.01)
        session, load_seconds = loading.result(), time.monotonic() - started
        try:
            found = [thread.submit(session.run, pixels).result() for pixels in batches]
        finally:
            thread.submit(session.close).result()
    worst = max(relative_difference(*pair) for pair in zip(found, expected, strict=True))
    detail = (
        f"differs from the plain graph by at most {worst:.2g}; loaded in {load_seconds:.0f} s, "
        f"beside {answers} answers of which the slowest took {longest_seconds:.2f} s"
    )
    assert worst <= tolerance(_PRECISION) and not session.notes, "; ".join([detail, *session.notes])
    return Finding(detail, {"difference": worst, "load_seconds": load_seconds, "longest_seconds": longest_seconds})
