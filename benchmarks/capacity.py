"""Which processes an image's CPU time goes to, with a device that takes none. Needs wrk."""

import argparse
import asyncio
import statistics
import tempfile
from pathlib import Path

import psutil

from benchmarks.contender import load
from benchmarks.servers import MOST_PHOTOS, enlarged, free_model, sample_photos
from tests.support.processes import plugins, serving
from tripod.images.decode import decode
from tripod.images.limits import DecodeLimits
from tripod.models.prepare import prepare
from tripod_backends import host

BATCH, FRONTS, ROUNDS, SECONDS = 32, 2, 5, 10
MOST_SHARE = 1 / 25


def cases_in(folder, photos, framing):
    for number, data in enumerate(photos):
        (path := folder / f"{len(data)}-{number}").write_bytes(data)
        yield path, decode(data, framing, DecodeLimits(), 1 << 30)[0]


def measure(server, cases, clients):
    """For each round, each kind of process's milliseconds for an image."""
    kinds = {
        "main": [psutil.Process(server.process.pid)],
        "worker": [psutil.Process(server.device("paced:0")["pid"])],
        "fronts": server.fronts(),
        "decoders": server.decoders(),
    }

    def reading():
        counts = {name: server.metric(f"tripod_{name}") for name in ("images_total", "batch_size_count")}
        return counts | {kind: sum(sum(each.cpu_times()[:2]) for each in found) for kind, found in kinds.items()}

    for _ in range(ROUNDS):
        before = reading()
        found = load(f"{server.url}/v1/classify", "image/jpeg", cases, clients, SECONDS)
        assert not found["wrong"], found
        used = {name: value - before[name] for name, value in reading().items()}
        images = used["images_total"]
        yield {kind: 1000 * used[kind] / images for kind in kinds}, images / used["batch_size_count"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; without it, scikit-image's photos")
    source = parser.parse_args().photos
    print(host.processor_name(), f"with {host.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = sorted((source or sample_photos(folder / "photos")).glob("*.jp*g"))[:MOST_PHOTOS]
        photos, model = [path.read_bytes() for path in paths], free_model(folder)
        framing = asyncio.run(prepare("free", str(model))).framing
        flags = "--device", "paced", "--max-batch", BATCH, "--fronts", FRONTS
        with serving(model, *flags, env=plugins(folder, paced="paced:PacedAdapter"), quiet=True) as server:
            for files, clients in [(photos, 3 * BATCH), ([*map(enlarged, photos[:3])], BATCH)]:
                rounds, batches = zip(*measure(server, [*cases_in(folder, files, framing)], clients), strict=True)
                size = statistics.mean(map(len, files)) / 1000
                print(f"\nJPEGs of {size:.0f} kB, in batches of {statistics.median(batches):.1f} on average")
                for kind in rounds[0]:
                    share = statistics.median(each[kind] / sum(each.values()) for each in rounds)
                    verdict = ", over its limit of 1/25" * (kind in ("main", "worker") and share > MOST_SHARE)
                    print(f"  {kind}: {statistics.median(each[kind] for each in rounds):.3f} ms, {share:.1%}{verdict}")


if __name__ == "__main__":
    main()
