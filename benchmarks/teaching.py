"""What words cost beside an embedding, and how well and how quickly five examples teach."""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.endurance import JPEG, timed
from benchmarks.fleet import quartiles
from benchmarks.timing import in_turns, milliseconds
from tests.support.processes import serving, tripod
from tripod import Classifier
from tripod.models.labels import imagenet
from tripod_backends import host

WORDS, EXAMPLES = "google/siglip-base-patch16-224", "facebook/dinov2-small"
# Ranges of ImageNet's class numbers.
GROUPS = {
    "bird": [(7, 24), (80, 100), (127, 146)],
    "dog": [(151, 268)],
    "insect": [(300, 326)],
    "reptile": [(33, 68)],
}
OBJECTS = [(398, 923)]


def words(arguments, _):
    classes = [name.split(",")[0] for name in [*imagenet().values()][::10]]
    with serving(WORDS, "--device", "cpu", quiet=True) as server:
        first = timed(lambda: server.classify(JPEG, classes=classes))[0]
        runs = {
            "words": lambda: server.classify(JPEG, classes=classes),
            "embed": lambda: server.post("/v1/embed", content=JPEG).raise_for_status(),
        }
        times = in_turns(runs, rounds=21, seconds=0.5)
    print(f"{len(classes)} known words: {milliseconds(times['words'])}; an embedding: {milliseconds(times['embed'])}")
    print(f"  {quartiles(times['words'], times['embed'])}; the first request, which read them, took {first:.0f} s")


def examples(arguments, folder):
    numbers = {synset: number for number, synset in enumerate(imagenet())}

    def photos(ranges):
        found = sorted(arguments.photos.glob("n*"))
        return [path for path in found if any(low <= numbers[path.name[:9]] <= high for low, high in ranges)]

    teaching, embedding = [], []
    for draw in range(arguments.draws):
        shutil.rmtree(folder / "examples", ignore_errors=True)
        rng, others = np.random.default_rng(draw), {}
        for name, ranges in GROUPS.items():
            (folder / "examples" / name).mkdir(parents=True)
            paths = rng.permutation(photos(ranges)) if draw else photos(ranges)
            for path in paths[:5]:
                shutil.copy(path, folder / "examples" / name)
            others |= dict.fromkeys(paths[5:], name)
        for times, command in [
            (embedding, ("embed", "examples", "--model", arguments.backbone, "-o", "v.npz")),
            (teaching, ("teach", arguments.backbone, "examples", "-o", "new.onnx")),
        ]:
            times.append(timed(lambda c=command: tripod(*c, "--device", "cpu", cwd=folder).check_returncode())[0])
        with Classifier(folder / "new.onnx", device="cpu") as model:
            named = [[p["label"] for p in each["predictions"]] for each in model.classify(others, 1)]
            refused = [not each["predictions"] for each in model.classify(photos(OBJECTS))]
        right = [found == [name] for found, name in zip(named, others.values(), strict=True)]
        print(
            f"draw {draw}: named {np.mean(right):.0%} of {len(right)}, refused {np.mean(refused):.0%} of {len(refused)}"
        )
    print(f"teaching takes {statistics.median(teaching):.1f} s, {quartiles(teaching, embedding)} the time of embedding")


def main():
    parts = {each.__name__: each for each in (words, examples)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--photos", type=Path, required=True, help="ImageNet photos, named by WordNet id")
    parser.add_argument("--backbone", default=EXAMPLES)
    parser.add_argument("--draws", type=int, default=5, help="the first takes each group's first five photos")
    arguments = parser.parse_args()
    print(f"{host.processor_name()} with {host.cpu_count()} cores")
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](arguments, Path(folder))


if __name__ == "__main__":
    main()
