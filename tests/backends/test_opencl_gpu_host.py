"""The host's code for GPUs, on a real driver that poses as one. Faults are put in at pyopencl's edge."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support import graphs
from tripod_backends import InferenceFailed, Limits, Unavailable
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("opencl")


@pytest.fixture
def cl():
    import pyopencl

    return pyopencl


@pytest.fixture
def open_gpu(monkeypatch, tmp_path):
    from tests.support.opencl import pose_as_gpu
    from tripod_backends.opencl.adapter import OpenClAdapter

    pose_as_gpu(monkeypatch)
    monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: OpenClAdapter.open("opencl", Limits())


@pytest.fixture
def model(tmp_path):
    return graphs.network_model(tmp_path)


def is_right(scores, model, pixels):
    return relative_difference(scores, graphs.network_scores(model.input.tensor(pixels))) < 1e-3


def intercept(monkeypatch, cl, function):
    """`function` gets the launch of each kernel but the probe, and what would really start it."""
    enqueue = cl.enqueue_nd_range_kernel

    def intercepted(queue, kernel, *sizes):
        real = lambda **options: enqueue(queue, kernel, *sizes, **options)  # noqa: E731
        return real() if kernel.function_name == "probe" else function(kernel.function_name, real)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", intercepted)


def test_a_second_batch_is_queued_while_the_first_is_held_up(open_gpu, model, monkeypatch, cl):
    adapter = open_gpu()
    session, gate = adapter.load(model), cl.UserEvent(adapter.runtime.context)
    first, second = model.input.sample(8, seed=1), model.input.sample(1, seed=2)
    intercept(monkeypatch, cl, lambda name, real: real(wait_for=[gate] if name == "reduce" else None))
    try:
        started = [session.start(first), session.start(model.input.tensor(second))]
        with pytest.raises(InferenceFailed, match="before an earlier one was collected"):
            session.start(second)
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert session.in_flight == 2
    assert is_right(started[0](), model, first) and is_right(started[1](), model, second)
    session.close()
    assert adapter.memory().used_bytes == 0


@pytest.mark.parametrize("as_gpu", [True, False])
def test_an_aborted_kernel_fails_its_batch_and_no_other(request, model, monkeypatch, cl, as_gpu):
    from tripod_backends.opencl.adapter import OpenClAdapter

    adapter = request.getfixturevalue("open_gpu")() if as_gpu else OpenClAdapter.open("opencl", Limits())
    session, pixels = adapter.load(model), model.input.sample(2)
    with monkeypatch.context() as patch:
        aborted = SimpleNamespace(command_execution_status=cl.status_code.OUT_OF_RESOURCES)
        intercept(patch, cl, lambda name, real: aborted if name == "reduce" else real())
        for _ in range(3):
            with pytest.raises(InferenceFailed, match=r"aborted layer .*, kernel reduce with status -5"):
                session.run(pixels)
    assert is_right(session.run(pixels), model, pixels)


def test_most_of_a_batch_is_slept_through(open_gpu, model, monkeypatch, cl):
    """The clock is a count of naps, and the batch ends at the fifth."""
    adapter, naps = open_gpu(), []
    session, gate, pixels = adapter.load(model), cl.UserEvent(adapter.runtime.context), model.input.sample(1)
    readings = iter([0.0, 0.0, 100.0])

    def nap(seconds):
        naps.append(seconds)
        if len(naps) == 5:
            gate.set_status(cl.command_execution_status.COMPLETE)
        time.sleep(seconds)

    clock = SimpleNamespace(perf_counter=lambda: next(readings, 100.0), sleep=nap)
    monkeypatch.setattr("tripod_backends.opencl.flights.time", clock)
    session.run(pixels)
    assert not naps
    intercept(monkeypatch, cl, lambda name, real: real(wait_for=[gate]))
    assert is_right(session.run(pixels), model, pixels)
    assert len(naps) >= 5


@pytest.mark.parametrize(("seconds", "max_batch"), [([5, 0.001, 5], 8), ([0.1, 0.06, 0.2], 4)])
def test_the_watchdog_goes_by_the_least_of_three_runs(open_gpu, model, monkeypatch, cl, seconds, max_batch):
    from tripod_backends.opencl.executable import Executable

    profile, runs, flushes = Executable.profile, iter(seconds * 2), []
    monkeypatch.setattr(Executable, "profile", lambda *given: [next(runs), *profile(*given)[1:]])
    session = open_gpu().load(model)
    assert session.max_batch == max_batch
    flush = cl.CommandQueue.flush
    monkeypatch.setattr(cl.CommandQueue, "flush", lambda queue: flushes.append(flush(queue)))
    session.run(model.input.sample(max_batch))
    assert (len(flushes) > 4) == (max_batch == 4)


def test_a_card_that_fills_late_costs_batch_size_and_not_the_tiles(open_gpu, model, monkeypatch, cl):
    from tests.support.plugins.faulty_opencl import driver_error

    adapter = open_gpu()
    roomy = adapter.load(model)
    most_bytes = adapter.memory().used_bytes * 0.7
    roomy.close()

    def launch(name, real):
        if adapter.memory().used_bytes > most_bytes:
            raise driver_error(cl.status_code.OUT_OF_RESOURCES)
        return real()

    intercept(monkeypatch, cl, launch)
    session = adapter.load(model)
    assert (session.max_batch, list(session.notes)) == (4, [])


def test_a_refused_tile_costs_no_batch_size_and_is_noted(open_gpu, model, monkeypatch, cl):
    from tests.support.plugins.faulty_opencl import driver_error

    refusals = iter([True, True])

    def launch(name, real):
        if name == "product_tiled" and next(refusals, False):
            raise driver_error(cl.status_code.OUT_OF_RESOURCES)
        return real()

    intercept(monkeypatch, cl, launch)
    session, pixels = open_gpu().load(model), model.input.sample(1)
    assert session.max_batch == 8 and "the driver refused a launch" in session.notes[0]
    assert is_right(session.run(pixels), model, pixels)


@pytest.fixture
def tuned(monkeypatch):
    """The small network's heaviest layer then counts as heavy. Gives the variants that are timed."""
    from tripod_backends.opencl import trials, tuning

    monkeypatch.setattr(tuning, "_LEAST_PRODUCTS", 1 << 21)
    monkeypatch.setattr(tuning, "_VARIANTS_AT_LOAD", 4)
    measure, timed = trials.Trials.measure, []

    def by_a_false_clock(self, policy):
        """Winograd is fastest, and the rules' choice slowest."""
        times, output = measure(self, policy)
        timed.extend(each.variant for each in times if "(16, 16, 3, 3)" in each.signature and each.flops)
        speed = lambda name: 0.01 if "winograd" in name else 1.0 if name == timed[0] else 0.1  # noqa: E731
        return [replace(each, seconds=speed(each.variant)) for each in times], output

    monkeypatch.setattr(trials.Trials, "measure", by_a_false_clock)
    return timed


def test_a_first_load_keeps_the_fastest_right_variant(open_gpu, model, tuned, monkeypatch, tmp_path, cl):
    from tripod_backends.opencl import winograd

    monkeypatch.setenv("TRIPOD_OPENCL_TUNE_SECONDS", "1000")
    monkeypatch.setattr(winograd, "_FILTERS", {side: -each * 2 for side, each in winograd._FILTERS.items()})
    model, pixels = replace(model, max_batch=1), model.input.sample(1)
    session = open_gpu().load(model)
    assert ["gave wrong results" in note for note in session.notes] == [True, True, False]
    assert "tuned 1 layer shapes" in session.notes[-1] and "changed 1" in session.notes[-1]
    (path,) = tmp_path.glob("cache/tuning/*.json")
    (winner,) = json.loads(path.read_text()).values()
    assert winner in tuned and "winograd" not in winner and winner.split()[0] != tuned[0].split()[0]
    assert is_right(session.run(pixels), model, pixels)

    tuned.clear()
    launched = []
    intercept(monkeypatch, cl, lambda name, real: launched.append(name) or real())
    assert (list(open_gpu().load(model).notes), tuned) == ([], [])
    assert launched[: launched.index("reduce")][-1] == f"product_{winner.split()[0]}"


@pytest.mark.parametrize(("seconds", "variants"), [("0", 0), ("1e-9", 1)])
def test_tuning_at_load_keeps_to_its_budget(open_gpu, model, tuned, monkeypatch, seconds, variants):
    monkeypatch.setenv("TRIPOD_OPENCL_TUNE_SECONDS", seconds)
    open_gpu().load(replace(model, max_batch=1))
    assert len(tuned) == variants
    monkeypatch.setenv("TRIPOD_OPENCL_TUNE_SECONDS", "soon")
    with pytest.raises(Unavailable, match="set it to a number of seconds"):
        open_gpu().load(model)


def test_binaries_are_kept_and_a_damaged_one_is_built_again(open_gpu, monkeypatch, tmp_path, cl):
    monkeypatch.setattr("tripod_backends.opencl.binaries._UNKEPT_PLATFORMS", ())
    program, sources = cl.Program, []
    monkeypatch.setattr(cl, "Program", lambda *given: sources.append(len(given) == 2) or program(*given))
    monkeypatch.setattr(cl, "Kernel", lambda built, name, real=cl.Kernel: real(built._get_prg(), name))
    open_gpu(), open_gpu()
    (path,) = tmp_path.glob("cache/kernels/*")
    path.write_bytes(path.read_bytes()[:-20])
    open_gpu(), open_gpu()
    assert sources == [True, False, True, False]


def test_pyopencl_keeps_no_cache_that_a_killed_worker_could_lock(tmp_path):
    code = "from tripod_backends import Limits, registry; registry.adapter_class('opencl').open('opencl', Limits())"
    environment = {key: value for key, value in os.environ.items() if key != "PYOPENCL_NO_CACHE"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert not [*tmp_path.glob("pyopencl"), *tmp_path.glob("pytools")]
