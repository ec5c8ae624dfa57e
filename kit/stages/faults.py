"""Real faults under load. No request may be lost, and none may get another's answer."""

import os
import signal
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kit import networks, servers
from kit.cases import cases_for
from kit.checks import Check, Finding, NotRun
from kit.load import posting
from tests.support.processes import until
from tripod_backends.budget import size_text
from tripod_backends.tolerance import tolerance

_RECOVERY_SECONDS = 180
# Room for a context, and for the libraries' workspaces.
_BASE_BYTES = {"cuda": 1536 << 20}
_NO_RACE = "--engine", "torch", "--max-batch", "32"


def checks(run):
    yield Check("the worker is killed", partial(_killed, run), run.problem)
    yield Check("a sticky CUDA error", partial(_sticky_error, run), run.unless_cuda)
    yield Check("the batch is too large for the memory limit", partial(_limited, run), run.problem)
    yield Check("memory runs out while serving", partial(_exhausted, run), run.unless_cuda)


@contextmanager
def _under_load(run, *flags, fallback=True):
    cases, on_cpu = cases_for("resnet", run), run.backend == "cpu"
    flags += ("--fallback", "cpu") * (fallback and not on_cpu)
    sabotage = servers.with_path(Path(__file__).parents[1] / "sabotage")
    with (
        servers.tripod(run, "resnet", *flags, env=sabotage) as (server, placed),
        posting(server.port, cases, tolerance("fp32"), 8 if on_cpu or run.quick else 64) as tally,
    ):
        _await_answers(run, tally)
        yield server, placed, tally
        _await_answers(run, tally)
    assert not tally.lost and not tally.wrong, tally.summary()


def _await_answers(run, tally):
    start = len(tally.answers)
    until(lambda: tally.wrong or sum(each[0] == run.device for each in tally.answers[start:]) >= 16, _RECOVERY_SECONDS)


def _finding(tally, detail, **figures):
    counts = {"answered": len(tally.answers), "lost": len(tally.lost), "wrong": len(tally.wrong)}
    return Finding(f"{tally.summary()}; {detail}", counts | figures)


def _replaced_after(run, server, number):
    """Seconds from the signal until a new worker is ready."""
    before, started = server.device(run.device), time.monotonic()
    os.kill(before["pid"], number)

    def is_back():
        now = server.device(run.device)
        return now["state"] == "ready" and now["restarts"] > before["restarts"]

    until(is_back, _RECOVERY_SECONDS)
    return time.monotonic() - started


def _killed(run):
    with _under_load(run) as (server, _, tally):
        seconds = _replaced_after(run, server, signal.SIGKILL)
    return _finding(tally, f"back in {seconds:.1f} s", recovery_seconds=seconds)


def _sticky_error(run):
    with _under_load(run, *_NO_RACE) as (server, _, tally):
        seconds = _replaced_after(run, server, signal.SIGUSR1)
        assert "device-side assert" in server.log, f"the worker was lost for another reason: {server.log[-1000:]}"
    return _finding(tally, f"back in {seconds:.1f} s", recovery_seconds=seconds)


def _limit_bytes(run, model):
    return _BASE_BYTES.get(run.backend, 64 << 20) + 2 * model.weight_bytes + 32 * model.activation_bytes_per_image


def _limited(run):
    model = networks.model("resnet", run.work, run.quick)
    limit_bytes = _limit_bytes(run, model)
    assert 1024 * model.activation_bytes_per_image > limit_bytes
    with _under_load(run, "--max-batch", 1024, "--memory-limit", limit_bytes, fallback=False) as (
        server,
        placed,
        tally,
    ):
        used_bytes = server.device(run.device)["memory"]["used_bytes"]
        assert max(placed["max_batch"] * model.activation_bytes_per_image, used_bytes) <= limit_bytes, (
            placed,
            used_bytes,
        )
    detail = f"{size_text(used_bytes)} used of {size_text(limit_bytes)}; {servers.described(placed)}"
    return _finding(tally, detail, used_bytes=used_bytes, limit_bytes=limit_bytes, max_batch=placed["max_batch"])


def _exhausted(run):
    limit_bytes = 2 * _limit_bytes(run, networks.model("resnet", run.work, run.quick))
    with _under_load(run, *_NO_RACE, "--memory-limit", limit_bytes) as (server, _, tally):
        os.kill(server.device(run.device)["pid"], signal.SIGUSR2)
        time.sleep(6)
        times = server.log.count("ran out of memory")
    if not times:
        raise NotRun(f"with all the limit's spare memory taken, no batch needed any; {tally.summary()}")
    return _finding(tally, f"it ran out {times} times", times=times)
