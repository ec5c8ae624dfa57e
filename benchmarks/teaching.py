"""What words cost beside an embedding, how well examples teach, and the honesty, time and memory of `teach`."""

import argparse
import json
import shutil
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageEnhance

from benchmarks.endurance import JPEG, timed
from benchmarks.fleet import quartiles
from benchmarks.parts import run_parts
from benchmarks.timing import in_turns, milliseconds
from tests.support import graphs
from tests.support.processes import COMMAND, serving, tripod
from tripod import Classifier
from tripod.models.labels import imagenet
from tripod.teaching.lessons import MOST_EXAMPLES
from tripod_backends.toolkit import cache_folder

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


def photos_of(arguments, ranges):
    numbers = {synset: number for number, synset in enumerate(imagenet())}
    found = sorted(arguments.photos.resolve().glob("n*"))
    return [path for path in found if any(low <= numbers[path.name[:9]] <= high for low, high in ranges)]


def burst(photo, shots, folder):
    """Save a photo as a hand-held camera would take it again: moved by up to 8%, lit otherwise, and with noise."""
    image, paths = Image.open(photo).convert("RGB"), [folder / f"{photo.stem}-{shot}.jpg" for shot in range(shots)]
    for path in paths:
        rng = np.random.default_rng([*path.name.encode()])
        left, top = rng.uniform(0, 0.08, 2) * image.size
        moved = image.crop((left, top, left + 0.92 * image.width, top + 0.92 * image.height))
        pixels = np.asarray(ImageEnhance.Brightness(moved).enhance(rng.uniform(0.9, 1.1)))
        Image.fromarray((pixels + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def labelled(path, rows):
    path.write_text("name,label\n" + "".join(f'"{name}",{label}\n' for name, label in rows))
    return path


def report_of(*arguments, **options):
    done = tripod(*arguments, "--device", "cpu", "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def examples(arguments, folder):
    teaching, embedding = [], []
    for draw in range(arguments.draws):
        shutil.rmtree(folder / "examples", ignore_errors=True)
        rng, others = np.random.default_rng(draw), {}
        for name, ranges in GROUPS.items():
            (folder / "examples" / name).mkdir(parents=True)
            paths = rng.permutation(photos_of(arguments, ranges)) if draw else photos_of(arguments, ranges)
            for path in paths[:5]:
                shutil.copy(path, folder / "examples" / name)
            others |= dict.fromkeys(paths[5:], name)
        shutil.rmtree(cache_folder() / "vectors", ignore_errors=True)  # So that `teach` embeds as much as `embed`.
        for times, command in [
            (embedding, ("embed", "examples", "--model", arguments.backbone, "-o", "v.npz")),
            (teaching, ("teach", arguments.backbone, "examples", "-o", "new.onnx")),
        ]:
            times.append(timed(lambda c=command: tripod(*c, "--device", "cpu", cwd=folder).check_returncode())[0])
        with Classifier(folder / "new.onnx", device="cpu") as model:
            named = [[p["label"] for p in each["predictions"]] for each in model.classify(others, 1)]
            refused = [not each["predictions"] for each in model.classify(photos_of(arguments, OBJECTS))]
        right = [found == [name] for found, name in zip(named, others.values(), strict=True)]
        print(
            f"draw {draw}: named {np.mean(right):.0%} of {len(right)}, refused {np.mean(refused):.0%} of {len(refused)}"
        )
    print(f"teaching takes {statistics.median(teaching):.1f} s, {quartiles(teaching, embedding)} the time of embedding")


def bursts(arguments, folder):
    """Teach from bursts of half of each group's photos, and set the figure of `teach` beside that of the other half."""
    groups = {name: photos_of(arguments, ranges) for name, ranges in GROUPS.items()}
    shots = {photo: burst(photo, 4, folder) for photos in groups.values() for photo in photos}

    def teach(labels):
        rows = [(shot, label) for photo, label in labels.items() for shot in shots[photo]]
        return report_of("teach", arguments.backbone, labelled(folder / "seen.csv", rows), "-o", folder / "new.onnx")

    figures, arbitrary = [], []
    for draw in range(arguments.draws):
        rng, seen, unseen = np.random.default_rng(draw), {}, {}
        for name, photos in groups.items():
            for place, photo in enumerate(rng.permutation(photos)):
                (unseen if place % 2 else seen)[photo] = name
        taught = teach(seen)
        judged = report_of("eval", folder / "new.onnx", labelled(folder / "unseen.csv", unseen.items()))
        figures.append((taught["accuracy_with_min_score"], judged["devices"][0]["top_1"]))
        print(
            f"draw {draw}: teach finds {sum(taught['scenes'].values())} scenes in {len(seen)} bursts and reports "
            f"{figures[-1][0]:.1%}; {len(unseen)} unseen photos give {figures[-1][1]:.1%}"
        )
        arbitrary.append(teach({photo: "abcd"[n % 4] for n, photo in enumerate(rng.permutation([*shots]))})["accuracy"])
    print("on average, teach reports {:.1%} and unseen photos give {:.1%}".format(*np.mean(figures, axis=0)))
    print(
        f"in four arbitrary classes, teach reports {np.mean(arbitrary):.1%} ({min(arbitrary):.1%} to {max(arbitrary):.1%})"
    )


def again(arguments, folder):
    """Time teaching with no vector cached, and then with 1% more examples."""
    photos, more = photos_of(arguments, [(0, 999)]), max(arguments.examples // 100, 1)
    each = -(-(arguments.examples + more) // len(photos))
    shots = (shot for photo in photos for shot in burst(photo, each, folder))
    rows = [(shot, "abcd"[n // each % 4]) for n, shot in enumerate(shots)]
    rows = [rows[n] for n in np.random.default_rng(0).permutation(len(rows))]

    def teach(chosen, new):
        asked = "teach", arguments.backbone, labelled(folder / "examples.csv", chosen), "-o", folder / "new.onnx"
        seconds, report = timed(lambda: report_of(*asked))
        assert report["embedded"] == new, report["embedded"]
        return seconds

    shutil.rmtree(cache_folder() / "vectors", ignore_errors=True)
    teach([(photo, "ab"[n % 2]) for n, photo in enumerate(photos[:4])], 4)  # The backbone's import is not timed.
    first = teach(rows[: arguments.examples], arguments.examples)
    second = teach(rows[: arguments.examples + more], more)
    print(
        f"{arguments.examples} examples take {first:.1f} s, and {more} more {second:.1f} s: {second / first:.2f} of it"
    )


def memory(arguments, folder):
    """The peak memory of all the processes of `teach` at its limit, with a tiny backbone of wide vectors."""
    rng, width = np.random.default_rng(0), 2048
    nodes = [
        graphs.node("Flatten", "x", "flat"),
        graphs.node("Gemm", "flat wide", "features", transB=1),
        graphs.node("Relu", "features", "kept"),
        graphs.node("Gemm", "kept head", "y", transB=1),
    ]
    weights = {"wide": rng.standard_normal((width, 192), np.float32), "head": np.eye(10, width, dtype=np.float32)}
    backbone = graphs.save(
        folder, "wide", graphs.graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 10]}, weights), "range = [-1, 1]"
    )
    for label in range(20):
        (own := folder / "examples" / str(label)).mkdir(parents=True)
        usual = rng.integers(0, 100, (8, 8, 3))
        for number in range(MOST_EXAMPLES // 20):
            Image.fromarray((usual + rng.integers(0, 156, usual.shape)).astype(np.uint8)).save(own / f"{number}.png")
    asked = "teach", backbone, folder / "examples", "-o", folder / "new.onnx", "--device", "cpu"
    with psutil.Popen([*COMMAND, *asked], stdout=subprocess.DEVNULL) as process:
        peak_bytes = 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = process, *process.children(recursive=True)
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
            time.sleep(0.05)
        assert process.wait() == 0
    print(f"{MOST_EXAMPLES} examples of {width} values: at most {peak_bytes / 1e9:.2f} GB resident, in all processes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="ImageNet photos, named by WordNet id")
    parser.add_argument("--backbone", default=EXAMPLES)
    parser.add_argument("--draws", type=int, default=5, help="the first takes each group's first five photos")
    parser.add_argument("--examples", type=int, default=1000, help="how many the part `again` starts from")
    run_parts(parser, words, examples, bursts, again, memory)


if __name__ == "__main__":
    main()
