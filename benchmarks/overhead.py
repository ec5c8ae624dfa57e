"""What keys, traces and the prediction log cost on a model that costs nothing, both off and on. Needs wrk.

Give it an earlier checkout to compare with, such as one made by `git worktree add ../before COMMIT`.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from benchmarks.contender import Contender
from benchmarks.servers import CLIENTS, MOST_PHOTOS, clear_cases, free_model, sample_photos
from tests.support.processes import ROOT, until
from tripod_backends import host


@contextmanager
def discarding_spans():
    """Gives the URL of an OTLP endpoint and a list of its exports' sizes. A real collector would take the same cores."""
    sizes = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sizes.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sizes
        finally:
            server.shutdown()


def running_from(checkout, cache):
    """The environment in which `python -m tripod` runs that checkout's code."""
    env = {"PYTHONPATH": f"{checkout / 'app'}{os.pathsep}{checkout / 'backends'}", "TRIPOD_CACHE_DIR": str(cache)}
    where = [sys.executable, "-c", "import tripod; print(tripod.__file__)"]
    if not Path(subprocess.check_output(where, env=os.environ | env, text=True)).is_relative_to(checkout):
        raise SystemExit(f"{checkout} is no checkout of Tripod; make one with: git worktree add FOLDER COMMIT")
    return env


def cost(rates, baseline):
    """The median share of throughput that is lost in a round, with a 95% bootstrap interval."""
    lost = 1 - np.divide(rates, baseline)
    low, high = np.percentile(np.median(np.random.default_rng(0).choice(lost, (2000, len(lost))), axis=1), [2.5, 97.5])
    return f"{np.median(lost):.1%} ({low:.1%} to {high:.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path, help="the checkout to compare with")
    parser.add_argument("--rounds", type=int, default=27)
    parser.add_argument("--seconds", type=int, default=1)
    arguments = parser.parse_args()
    if not shutil.which("wrk"):
        raise SystemExit("The load generator is missing; run: apt-get install wrk")
    print(host.processor_name(), f"with {host.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as name, discarding_spans() as (collector, exports), ExitStack() as stack:
        folder = Path(name)
        model, log = free_model(folder), folder / "predictions.jsonl"
        photos = [path.read_bytes() for path in sorted(sample_photos(folder / "photos").iterdir())]
        cases = clear_cases(model, photos, MOST_PHOTOS)
        now = running_from(ROOT.resolve(), folder / "cache")
        switches = {
            "TRIPOD_PREDICTION_LOG": str(log),
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector,
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0.01",
            "no_proxy": "*",
        }
        earlier = running_from(arguments.earlier.resolve(), folder / "earlier-cache")
        servers = {}
        for label, env in {"earlier": earlier, "off": now, "on": now | switches}.items():
            # One engine for all, since trying the others would take the cores in some rounds.
            servers[label] = Contender("tripod", model, cases, folder, "--engine=onnxruntime", env=env)
            stack.callback(servers[label].stop)
            servers[label].warm()
        for number in range(arguments.rounds):
            for server in random.Random(number).sample(list(servers.values()), len(servers)):
                with server.running():
                    server.rounds.append(server.load(CLIENTS, arguments.seconds))
        with servers["on"].running():
            until(lambda: exports, 30)
        lines = log.read_bytes().count(b"\n")
        assert lines >= sum(servers["on"].column("right")), "the prediction log dropped lines"
    for label, server in servers.items():
        rate, cpu_ms, wrong = server.median("rate"), server.median("own_cpu_ms"), sum(server.column("wrong"))
        print(f"{label}: {rate:.0f} images a second, {cpu_ms:.3f} ms of the front's time each, {wrong:.0f} wrong")
    print(f"The log got {lines} lines, and the collector {sum(exports) / 1000:.0f} kB of spans")
    earlier, off, on = (server.column("rate") for server in servers.values())
    print(f"With everything off, against the earlier checkout: costs {cost(off, earlier)}")
    print(f"With the log and 1% of requests traced, against the earlier checkout: costs {cost(on, earlier)}")
    print(f"With the log and 1% of requests traced, against everything off: costs {cost(on, off)}")


if __name__ == "__main__":
    main()
