"""The capacity that `tripod bench --server` finds, beside wrk's highest rate, on a model that costs nothing."""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.contender import load
from benchmarks.servers import MOST_PHOTOS, clear_cases, free_model, sample_photos
from benchmarks.timing import ratio
from tests.support.processes import serving, tripod
from tripod_backends import host

WRK_CLIENTS = (16, 64)
MOST_DIFFERENCE = 0.2


def wrk_rate(server, cases, seconds):
    """wrk's clients wait for each answer, so its rate is the server's limit at the better number of clients."""
    runs = [load(f"{server.url}/v1/classify", "image/jpeg", cases, clients, seconds) for clients in WRK_CLIENTS]
    assert not any(run["wrong"] for run in runs), runs
    return max(run["rate"] for run in runs)


def found_capacity(server, cases, seconds):
    done = tripod("bench", "--server", server.url, *(path for path, _ in cases), "--seconds", seconds, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; without it, scikit-image's photos")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=3, help="for each of wrk's runs, and each rate of the load test")
    arguments = parser.parse_args()
    if not shutil.which("wrk"):
        raise SystemExit("The load generator is missing; run: apt-get install wrk")
    print(host.processor_name(), f"with {host.cpu_count()} cores, shared by the server and its client")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, source, cases = free_model(folder), arguments.photos or sample_photos(folder / "photos"), []
        photos = [path.read_bytes() for path in sorted(source.glob("*.jp*g"))]
        for number, (data, index) in enumerate(clear_cases(model, photos, MOST_PHOTOS)):
            (path := folder / f"{number}.jpg").write_bytes(data)
            cases.append((path, index))
        # With the engine named, no trial of another one takes the cores during a round.
        with serving(model, "--device", "cpu", "--engine", "onnxruntime", quiet=True) as server:
            load(f"{server.url}/v1/classify", "image/jpeg", cases, 4, 3)
            own, peer = [], []
            for _ in range(arguments.rounds):
                peer.append(wrk_rate(server, cases, arguments.seconds))
                own.append((report := found_capacity(server, cases, arguments.seconds))["capacity"])
                limit = ", limited by the client" * report["client_was_the_limit"]
                print(f"  wrk {peer[-1]:.0f}, tripod bench {own[-1]:g} in {len(report['steps'])} steps{limit}")
    share = ratio(own, peer)
    print(
        f"tripod bench finds {statistics.median(own):g} requests a second, {share:.2f}x wrk's {statistics.median(peer):.0f}"
    )
    print(f"That is {'within' if abs(share - 1) <= MOST_DIFFERENCE else 'outside'} the target of {MOST_DIFFERENCE:.0%}")


if __name__ == "__main__":
    main()
