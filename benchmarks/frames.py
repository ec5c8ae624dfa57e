"""What tiles cost beside ready crops, and a video beside PyAV alone; and a command's memory on a long video."""

import argparse
import asyncio
import io

import av
import numpy as np
from PIL import Image

from benchmarks.bulk import SETTINGS, peak_bytes
from benchmarks.fleet import quartiles
from benchmarks.parts import run_parts
from benchmarks.servers import free_model
from benchmarks.timing import in_turns, milliseconds
from tests.support import graphs
from tests.support.pictures import encoded, photo
from tests.support.videos import video
from tripod import Classifier
from tripod.images.tiles import Tiles
from tripod.models.prepare import prepare

SIZE, RATE = (1920, 1080), 30


def scene():
    """A photo that is larger than a frame, with grain, since a smooth enlargement would decode faster than a camera's."""
    pixels = np.asarray(Image.open(photo("chelsea.png")).resize((2400, 1400)), np.int16)
    return (pixels + np.random.default_rng(0).integers(-6, 7, (1400, 2400, 1))).clip(0, 255).astype(np.uint8)


def tiles(arguments, folder):
    frame = Image.fromarray(scene()[: SIZE[1], : SIZE[0]])
    whole = encoded(frame, "JPEG", quality=90)
    crops = [encoded(frame.crop((x, y, x + w, y + h)), "JPEG", quality=90) for x, y, w, h in Tiles(3, 2).regions(*SIZE)]
    real = asyncio.run(prepare("model", arguments.model)).model.onnx_path
    for title, model in {arguments.model: real, "a model that costs nothing": free_model(folder)}.items():
        with Classifier(model, **SETTINGS) as classifier:
            runs = {
                "tiles": lambda: classifier.classify(whole, tiles="3x2"),
                "crops": lambda: classifier.classify(crops),
            }
            times = in_turns(runs, arguments.rounds, 0.5)
        print(f"{title}: six tiles take {milliseconds(times['tiles'])}, six crops {milliseconds(times['crops'])}")
        print(f"  {quartiles(times['tiles'], times['crops'])}", flush=True)


def pyav_alone(data, seconds, *, seeks):
    """Decode as far as the first frame of each second, on all cores, and convert nothing."""
    with av.open(io.BytesIO(data)) as file:
        stream, due = file.streams.video[0], 0
        stream.thread_type = "AUTO"
        while due < seconds:
            if seeks:
                file.seek(int(due / stream.time_base), stream=stream)
            for frame in file.decode(stream):
                if frame.time >= due - 1e-6 and ((due := due + 1) == seconds or seeks):
                    break


def videos(arguments, folder):
    pixels, seconds = scene(), 10

    def panning(number, _):
        return np.ascontiguousarray(pixels[number : number + SIZE[1], number : number + SIZE[0]])

    times = [number / RATE for number in range(seconds * RATE)]
    with Classifier(free_model(folder), **SETTINGS) as classifier:
        for keyframes in (RATE, 2 * RATE, 250):
            data = video(times=times, draw=panning, g=keyframes, bf=3, preset="veryfast", sc_threshold=0)
            (path := folder / "clip.mp4").write_bytes(data)
            assert [each["seconds"] for each in classifier.classify(path, every=1)] == [*range(seconds)]
            runs = {
                "tripod": lambda path=path: classifier.classify(path, every=1),
                "reading on": lambda data=data: pyav_alone(data, seconds, seeks=False),
                "seeking": lambda data=data: pyav_alone(data, seconds, seeks=True),
            }
            found = in_turns(runs, arguments.rounds)
            way = min(["reading on", "seeking"], key=lambda each: np.median(found[each]))
            print(
                f"{seconds} s of 1080p H.264 with a keyframe every {keyframes} frames: every=1 takes "
                f"{milliseconds(found['tripod'])}, and PyAV alone {milliseconds(found[way])} by {way}"
            )
            print(f"  {quartiles(found['tripod'], found[way])}", flush=True)


def memory(_, folder):
    model, peaks = graphs.save(folder), {}
    for seconds in (1, 500, 5000):  # The first run imports the model.
        (path := folder / f"{seconds}.mp4").write_bytes(video(seconds=seconds, preset="ultrafast"))
        peaks[seconds] = peak_bytes("classify", path, "--model", model, "--frames=all", "-o", path.with_suffix(".csv"))
    print(f"classify --frames all: {peaks[500] >> 20} MiB at 5,000 frames, {peaks[5000] >> 20} MiB at 50,000")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--model", default="microsoft/resnet-50", help="the model for the tiles")
    run_parts(parser, tiles, videos, memory)


if __name__ == "__main__":
    main()
