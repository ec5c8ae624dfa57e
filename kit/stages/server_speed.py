"""Tripod's server beside FastAPI and torch, in turns, from JPEGs to labels."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.timing import ratio
from kit import servers
from kit.cases import cases_for
from kit.checks import RECORDED, Check, Finding
from kit.load import in_turns
from tests.support.processes import until
from tripod_backends import host
from tripod_backends.tolerance import tolerance

# The peer resizes with Pillow, whose pixels are not quite Tripod's.
_PEER_TOLERANCE = tolerance("fp16")
_MOST_PEER_WORKERS = 8
_PEER_WORKER_BYTES = 2 << 30


def checks(run):
    precision = "fp16" if run.backend == "cuda" else "fp32"
    yield Check(f"resnet at {precision}", partial(_measure, run, precision), servers.lacking_peer(run, precision))


@contextmanager
def _peer(run, precision, workers):
    device, environment = run.backend, servers.only_card(run)
    with tempfile.TemporaryDirectory() as ready, socket.create_server(("127.0.0.1", 0)) as free:
        port, threads = free.getsockname()[1], 1 if device == "cuda" else max(1, host.compute_threads() // workers)
        free.close()
        choices = json.dumps({"device": device, "precision": precision, "threads": threads, "ready": ready})
        options = f"--port {port} --workers {workers} --log-level error --timeout-worker-healthcheck 120"
        command = [sys.executable, "-m", "uvicorn", "kit.peer_server:app", *options.split()]
        with subprocess.Popen(command, env=os.environ | environment | {"PEER_SERVER": choices}) as process:
            try:
                until(lambda: process.poll() is not None or (len(os.listdir(ready)) >= workers and _listens(port)), 180)
                assert process.poll() is None, "the FastAPI server did not start"
                yield port
            finally:
                process.terminate()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _peer_workers(run):
    room = servers.card(run).total_bytes // 2 // _PEER_WORKER_BYTES
    return [1] if run.quick else sorted({1, max(1, min(host.cpu_count(), _MOST_PEER_WORKERS, room))})


def _measure(run, precision):
    with ExitStack() as stack:
        tripod = servers.tripod(run, "resnet", "--precision", precision, decode="auto", tuned=True)
        server, placement = stack.enter_context(tripod)
        targets = {"Tripod": (server.port, tolerance(precision))}
        for workers in _peer_workers(run):
            port = stack.enter_context(_peer(run, precision, workers))
            targets[f"FastAPI and torch, {workers} worker{'s' * (workers > 1)}"] = port, _PEER_TOLERANCE
        clients, rates, latencies = in_turns(run, targets, cases_for("resnet", run))
    peers = list(targets)[1:]
    throughput = min(ratio(rates["Tripod"], rates[peer]) for peer in peers)
    latency = max(ratio(latencies["Tripod"], latencies[peer]) for peer in peers)
    lines = [
        f"{label}: {statistics.median(rates[label]):.1f} requests/s, {statistics.median(latencies[label]):.1f} ms alone"
        for label in targets
    ]
    verdict = f"{throughput:.2f} times the best peer's throughput with {clients} clients, {latency:.2f} of its latency"
    figures = {"requests_per_second": rates, "one_client_ms": latencies, "throughput": throughput, "latency": latency}
    return Finding("; ".join([verdict, *lines, servers.described(placement)]), figures, RECORDED)
