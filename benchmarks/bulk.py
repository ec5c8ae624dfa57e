"""Large jobs: a tar beside a folder, Ray Data beside `tripod classify`, and memory at ten times the images."""

import argparse
import asyncio
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from benchmarks.endurance import JPEG, timed, watching
from benchmarks.parts import run_parts
from benchmarks.servers import free_model
from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import COMMAND
from tripod import RayClassifier
from tripod.models.prepare import prepare

# A fixed engine, since autotuning would take the processor during some runs and not others.
SETTINGS = {"device": "cpu", "engine": "onnxruntime"}
FLAGS = [f"--{key}={value}" for key, value in SETTINGS.items()]
RAY_BATCH = 64


def spread(first, second):
    ratios = [a / b for a, b in zip(first, second, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def as_folder(path, data, count):
    """A thousand files to a folder, as large collections are kept."""
    for number in range(count):
        (path / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        (path / str(number // 1000) / f"{number}.jpg").write_bytes(data)
    return path


def as_tar(path, data, count):
    with tarfile.open(path, "w") as archive:
        for number in range(count):
            info = tarfile.TarInfo(f"{number}.jpg")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def command_rate(source, model, count):
    """Images a second from `tripod classify`, once it has given its first few results."""
    command = [*COMMAND, "classify", source, "--model", model, *FLAGS, "--top-k=1", "--format=jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        times = [time.monotonic() for _ in process.stdout]
    assert process.returncode == 0 and len(times) == count
    return (count - RAY_BATCH) / (times[-1] - times[RAY_BATCH - 1])


def tar(arguments, folder):
    """With a model that costs nothing, so that reading and decoding set the pace."""
    count, model = arguments.images or 2000, free_model(folder)
    sources = [as_tar(folder / "photos.tar", JPEG, count), as_folder(folder / "photos", JPEG, count)]
    rates = {source: [] for source in sources}
    for turn in range(arguments.rounds):
        for source in sources[:: (-1) ** turn]:
            rates[source].append(command_rate(source, model, count))
    from_tar, from_folder = rates.values()
    print(f"a tar: {statistics.median(from_tar):.0f} images a second; a folder: {statistics.median(from_folder):.0f}")
    print(f"  {spread(from_tar, from_folder)}")


class Timed(RayClassifier):
    """Notes when each batch is finished."""

    def __call__(self, batch, notes):
        found = super().__call__(batch)
        with open(notes, "a") as file:
            print(time.monotonic(), len(batch["bytes"]), file=file)
        return found


def ray(arguments, folder):
    """Ray is started in namespaces of its own, where it can reach only loopback and none of its processes is left.

    That needs root.
    """
    shutil.copy(asyncio.run(prepare("model", arguments.model)).model.onnx_path, folder / "model.onnx")
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    isolated += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    code = f"from benchmarks.bulk import ray_rounds; ray_rounds({str(folder)!r}, {arguments.images or 448}, {arguments.rounds})"
    subprocess.run(
        [*isolated, sys.executable, "-c", code], check=True, env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    )


def ray_rounds(folder, count, rounds):
    import ray

    photos, model = as_folder(Path(folder, "photos"), JPEG, count), f"{folder}/model.onnx"
    theirs, ours, extra_seconds = [], [], []

    def job(labels, notes):
        ray.data.read_binary_files(photos, include_paths=True).map_batches(
            Timed,
            fn_constructor_kwargs={"model": model, **SETTINGS},
            fn_kwargs={"notes": notes},
            compute=ray.data.ActorPoolStrategy(size=1),
            batch_size=RAY_BATCH,
        ).drop_columns(["bytes"]).write_parquet(labels)

    for turn in range(rounds):
        command_seconds, rate = timed(lambda: command_rate(photos, model, count))
        ours.append(rate)
        # Ray runs only during its own turn, so that its idle processes cost the command nothing.
        ray.init("local", include_dashboard=False, logging_level="error", log_to_driver=False)
        labels, notes = f"{folder}/labels{turn}", Path(folder, f"notes{turn}")
        extra_seconds.append(timed(lambda labels=labels, notes=notes: job(labels, notes))[0] - command_seconds)
        ray.shutdown()
        assert pq.read_table(labels)["error"].null_count == count
        batches = [[*map(float, line.split())] for line in notes.read_text().splitlines()]
        theirs.append(sum(size for _, size in batches[1:]) / (batches[-1][0] - batches[0][0]))
    print(
        f"Ray Data: {statistics.median(theirs):.1f} images a second after its first batch; tripod classify: {statistics.median(ours):.1f}"
    )
    print(
        f"  {spread(theirs, ours)}; with its start and its writing, Ray's job of {count} took {statistics.median(extra_seconds):.1f} s longer"
    )


def peak_bytes(*arguments):
    """The most resident memory that a command and its children held together."""
    with psutil.Popen([*COMMAND, *arguments, *FLAGS], stderr=subprocess.DEVNULL) as process:

        def resident():
            total = 0
            with suppress(psutil.NoSuchProcess):
                for each in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        total += each.memory_info().rss
            return total

        with watching(resident, 0.1) as readings:
            assert process.wait() == 0
    return max(readings)


def memory(arguments, folder):
    """With tiny images and a tiny model, so that whatever is kept for each image shows."""
    few, model = arguments.images or 10_000, graphs.save(folder, proto=graphs.network(side=16))
    tars = {count: as_tar(folder / f"{count}.tar", flat(7), count) for count in (few, 10 * few)}
    folders = {count: as_folder(folder / str(count), flat(7), count) for count in tars}
    # The first run imports the model, in a process that later runs do not start.
    peak_bytes("embed", folders[few] / "0/0.jpg", "--model", model, "-o", folder / "imported.npz")
    for title, command, sources, ending in [
        ("a folder to CSV", "classify", folders, "csv"),
        ("a tar to Parquet", "classify", tars, "parquet"),
        ("a tar to .npz", "embed", tars, "npz"),
    ]:
        small, large = (
            peak_bytes(command, source, "--model", model, "-o", folder / f"{count}.{ending}")
            for count, source in sources.items()
        )
        print(
            f"{command}, {title}: {small >> 20} MiB at {few:,} images, {large >> 20} MiB at {10 * few:,}; {large / small:.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, help=f"how many in a run, over {2 * RAY_BATCH}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="microsoft/resnet-50", help="the model for Ray Data")
    run_parts(parser, tar, ray, memory)


if __name__ == "__main__":
    main()
