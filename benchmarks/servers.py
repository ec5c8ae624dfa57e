"""Tripod beside LitServe, mosec and plain FastAPI, on the CPU. Needs wrk and PoCL."""

import argparse
import asyncio
import io
import json
import random
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import peers
from benchmarks.chart import chart
from benchmarks.contender import Contender
from tests.support import graphs
from tests.support.graphs import node
from tests.support.pictures import encoded
from tests.support.processes import tripod
from tripod.models.prepare import prepare
from tripod.models.sources import DEFAULT_MODEL
from tripod_backends import host

SCENES = {
    "fp32": "ResNet-50, fp32",
    "int8": "ResNet-50, quantised by tripod quantize",
    "free": "A model that costs nothing",
    "large": "The same, on 12-megapixel JPEGs",
}
CLIENTS, MOST_PHOTOS = 16, 64
HEATS, ENGINE_SECONDS = 2, 2


def sample_photos(folder):
    folder.mkdir()
    for name in (
        "chelsea.png",
        "coffee.png",
        "astronaut.png",
        "rocket.jpg",
        "motorcycle_left.png",
        "motorcycle_right.png",
    ):
        Image.open(files("skimage") / "data" / name).convert("RGB").save(folder / f"{name}.jpg", quality=92)
    return folder


def enlarged(data):
    """With grain, since a smooth enlargement would decode faster than a camera's file."""
    pixels = np.asarray(Image.open(io.BytesIO(data)).convert("RGB").resize((4000, 3000)), np.int16)
    grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    return encoded(Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)), "JPEG", quality=88)


def free_model(folder):
    """Names the strongest colour, among 1000 classes."""
    nodes = [node("GlobalAveragePool", "x", "a"), node("Flatten", "a", "b"), node("Gemm", "b w bias", "y")]
    constants = {"w": 30 * np.eye(3, 1000, dtype=np.float32), "bias": np.float32(-100) * (np.arange(1000) > 2)}
    return graphs.save(
        folder, "free", graphs.graph(nodes, {"x": ["n", 3, 224, 224]}, {"y": ["n", 1000]}, constants), None
    )


def clear_cases(model, photos, count):
    """Photos on which the model is sure, so that a different answer is an error and not rounding."""
    run, cases = peers.engine(str(model), host.compute_threads()), []
    for data in photos:
        first, second = peers.best_five(run([peers.preprocess(data)])[0])["predictions"][:2]
        if first["score"] - second["score"] > 0.8:
            cases.append((data, first["index"]))
        if len(cases) == count:
            break
    return cases


def entrants(scene, models, source):
    cores, model = host.compute_threads(), models[scene]
    yield ("tripod", DEFAULT_MODEL if scene == "fp32" else model), {"cold": scene == "fp32"}
    if scene == "fp32":
        yield ("tripod", models["int8"]), {"precision": "int8"}
        yield ("tripod", DEFAULT_MODEL, "--engine=onnxruntime"), {"engine": "onnxruntime"}
        if host.has_bf16():
            yield ("tripod", DEFAULT_MODEL, "--precision=fast"), {"precision": "fast"}
        yield ("fastapi", source), {"threads": cores}
    shapes = (
        [(1, cores, 1), (cores, 1, 1), (cores, 1, 4)]
        if scene in ("fp32", "int8")
        else [(cores, 1, 1), (cores + 1, 1, 1), (cores, 1, 4)]
    )
    for server in ("litserve", "mosec"):
        for workers, threads, batch in shapes:
            yield (server, model), {"workers": workers, "threads": threads, "batch": batch}


def engine_alone(model, tensor):
    """Four ways for ONNX Runtime to use the cores. Each, when called, measures its images a second."""
    cores = host.compute_threads()
    together, alone = peers.engine(str(model), cores), peers.engine(str(model), 1)

    def apart(size):
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(alone, [[tensor] * size] * (8 * cores // size)))

    def rate(run, images):
        count, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < ENGINE_SECONDS:
            run()
            count += images
        return count / seconds

    shared = [partial(rate, partial(together, [tensor] * size), size) for size in (1, 8)]
    return shared + [partial(rate, partial(apart, size), 8 * cores) for size in (1, 4)]


def play(contenders, ways, rounds, seconds):
    """The order is shuffled, so that nobody always follows the same rival. Gives each way's rates."""

    def turn(each):
        with each.running():
            each.rounds.append(each.load(CLIENTS, seconds) | {"alone": each.load(1, 2)["p50"]})

    for each in contenders:
        each.rounds = []
    rates = {way: [] for way in ways}
    turns = [partial(turn, each) for each in contenders] + [lambda way=way: rates[way].append(way()) for way in ways]
    for number in range(rounds):
        for run in random.Random(number).sample(turns, len(turns)):
            run()
    return rates


def measure(scene, models, source, cases, folder, arguments):
    """Heats choose each peer's settings and a final measures them, since the best of many noisy runs flatters."""
    with ExitStack() as stack:
        contenders = []
        for (server, served, *flags), setting in entrants(scene, models, source):
            if server in arguments.servers:
                contenders.append(Contender(server, served, cases, folder, *flags, **setting))
                stack.callback(contenders[-1].stop)
                contenders[-1].warm()
        own, others = ([each for each in contenders if (each.server == "tripod") == ours] for ours in (True, False))
        ways = engine_alone(models[scene], peers.preprocess(cases[0][0]))
        rates = play(others, ways, HEATS, arguments.seconds)
        way = max(ways, key=lambda way: statistics.median(rates[way]))
        by_server = {each.server: each for each in sorted(others, key=lambda each: each.median("rate"))}
        quickest = sorted(others, key=lambda each: each.median("alone"))[:1]
        finalists = list(dict.fromkeys([*own, *by_server.values(), *quickest]))
        return report(scene, finalists, play(finalists, [way], arguments.rounds, arguments.seconds)[way])


def report(scene, contenders, ceilings):
    def spread(first, second):
        low, middle, high = np.percentile(np.divide(first, second), [25, 50, 75])
        return f"{middle:.2f}x ({low:.2f} to {high:.2f})"

    keys = ("rate", "p50", "p99", "alone", "memory_mib", "own_cpu_ms", "wrong")
    rows = [{"server": c.server, "setting": c.setting} | {k: round(c.median(k), 2) for k in keys} for c in contenders]
    print(f"\n{SCENES[scene]}: ONNX Runtime alone does {statistics.median(ceilings):.1f} images a second")
    for row in rows:
        print(" ", *(f"{key} {value}," for key, value in row.items()))
    others = [each for each in contenders if each.server != "tripod"]
    for own in (each for each in contenders if each.server == "tripod"):
        print(f"  tripod {own.setting}: {spread(own.column('rate'), ceilings)} ONNX Runtime alone")
        if others:
            fastest = max(others, key=lambda each: each.median("rate"))
            quickest = min(others, key=lambda each: each.median("alone"))
            print(f"    {spread(own.column('rate'), fastest.column('rate'))} the best peer's throughput")
            print(f"    {spread(own.column('alone'), quickest.column('alone'))} the best peer's one-client p50")
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", default=list(SCENES), help=", ".join(SCENES))
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; without it, scikit-image's photos")
    parser.add_argument("--servers", default="tripod,litserve,mosec,fastapi")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    if not shutil.which("wrk"):
        raise SystemExit("The load generator is missing; run: apt-get install wrk")
    print(host.processor_name(), f"with {host.cpu_count()} cores")
    resnet = asyncio.run(prepare("resnet", DEFAULT_MODEL))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = arguments.photos or sample_photos(folder / "photos")
        photos = [path.read_bytes() for path in sorted(source.glob("*.jp*g"))]
        models = {"fp32": resnet.model.onnx_path, "int8": folder / "int8.onnx"} | dict.fromkeys(
            ("free", "large"), free_model(folder)
        )
        if {"fp32", "int8"}.intersection(arguments.scenes):
            done = tripod("quantize", DEFAULT_MODEL, "--images", source, "-o", models["int8"], "--json")
            print("\nQuantised:", json.loads(done.stdout))
        results = {}
        for scene in arguments.scenes:
            cases = clear_cases(models[scene], photos, 3 if scene == "large" else MOST_PHOTOS)
            if scene == "large":
                cases = clear_cases(models[scene], [enlarged(data) for data, _ in cases], 3)
            print(f"\n{len(cases)} JPEGs of {statistics.mean(len(data) for data, _ in cases) / 1000:.0f} kB on average")
            results[SCENES[scene]] = measure(scene, models, resnet.source.path, cases, folder, arguments)
    if arguments.chart:
        arguments.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
