"""Times two ways of running a model against each other, in short turns between the batches of requests."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import psutil

from tripod.worker.autotuning.rehearsal import Interrupted
from tripod.worker.autotuning.verdict import Round, Verdict, batch_plan, is_disturbed, judge
from tripod.worker.batcher import Batcher, Resident
from tripod_backends import Adapter
from tripod_backends.toolkit import host, run_batches

Timer = Callable[[], float]
"""Does some work, and returns the seconds that it took for each image."""

_TURN_SECONDS = 0.25
# While requests are waiting, they have the device for this many times as long as each turn took.
_REQUESTS_SHARE = 3


def engine_timer(adapter: Adapter, resident: Resident, seconds_per_image: float) -> Timer:
    """Returns a timer that runs full batches of a loaded model, on the thread that owns its session."""
    size, count = batch_plan(seconds_per_image, resident.loaded.max_batch, _TURN_SECONDS)
    work = partial(run_batches, resident.session, [resident.load_request.model.input.sample(size)] * count)
    return lambda: resident.thread.submit(adapter.elapsed_seconds, work).result() / (size * count)


def compare(batcher: Batcher, incumbent: Timer, challenger: Timer, *, threads: int, stop: threading.Event) -> Verdict:
    """Times the incumbent and the challenger in rounds, until there is a verdict.

    They take turns to go first, so that a host that is speeding up or slowing down favours neither.
    """
    rounds: list[Round] = []
    server = _server_processes()
    while not (verdict := judge(rounds)):
        order = [incumbent, challenger][:: -1 if len(rounds) % 2 else 1]
        found = {timer: _turn(batcher, timer, threads, server, stop) for timer in order}
        rounds.append(Round(found[incumbent][0], found[challenger][0], any(busy for _, busy in found.values())))
    return verdict


def _turn(
    batcher: Batcher, timer: Timer, threads: int, server: Sequence[psutil.Process], stop: threading.Event
) -> tuple[float, bool]:
    """Runs a timer with the device to itself. Returns its result, and whether other programs disturbed it."""
    with batcher.exclusive() as requests_wait:
        started, before = time.monotonic(), _seconds_of_other_programs(server)
        seconds_per_image = timer()
        seconds, taken_seconds = time.monotonic() - started, _seconds_of_other_programs(server) - before
        pause_seconds = _REQUESTS_SHARE * seconds * requests_wait()
    if stop.wait(pause_seconds):
        raise Interrupted
    processors = len(host.affinity()) or host.cpu_count()
    return seconds_per_image, is_disturbed(
        taken_processors=taken_seconds / seconds, processors=processors, threads=threads
    )


def _server_processes() -> list[psutil.Process]:
    """Returns the server's other processes.

    Their work does not count as a disturbance, since an engine has to run beside them anyway.
    """
    parent = psutil.Process(os.getppid())
    found = [parent]
    for each in parent.children(recursive=True):
        with suppress(psutil.Error):
            found += [each] * (each.pid != os.getpid() and "tripod.processes.child" in each.cmdline())
    return found


def _seconds_of_other_programs(server: Sequence[psutil.Process]) -> float:
    """Returns how long this process's processors have worked for other programs or other virtual machines."""
    allowed, own = host.affinity(), time.process_time()
    for each in server:
        with suppress(psutil.Error):
            own += sum(each.cpu_times()[:2])
    times = [each for number, each in enumerate(psutil.cpu_times(percpu=True)) if not allowed or number in allowed]
    return float(sum(getattr(each, kind, 0) for each in times for kind in ("user", "nice", "system", "steal"))) - own
