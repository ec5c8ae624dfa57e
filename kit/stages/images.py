"""An image's way to the model: JPEGs decoded and resized on the device, and pixels uploaded from pinned memory."""

import io
import statistics
import time
from collections import deque
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from PIL import Image
from torch.profiler import DeviceType, profile

from benchmarks.timing import in_turns, ratio
from kit import networks
from kit.checks import RECORDED, Check, Finding, NotRun
from tests.support.device_jpegs import SIZES, as_pillow_frames_it, launches_of
from tripod.images.geometry import Framing
from tripod.worker.jpegs import described
from tripod_backends import ImageInput, Limits, Unavailable
from tripod_backends.engines.torch_jpegs import decoded
from tripod_backends.engines.torch_resize import resized
from tripod_backends.registry import adapter_class
from tripod_backends.tolerance import relative_difference, tolerance

_FRAMING = Framing(height=224, width=224, crop_fraction=0.875)
_MOST_LEVELS = 3
_USUAL_SIZE = 500, 375


def checks(run):
    bench = _Bench(run)
    yield Check("32 sizes take the launches of one size", partial(_launches, bench), run.unless_torch)
    yield Check("resized pixels are Pillow's", partial(_pixels, bench), run.unless_torch)
    yield Check("decoding does not disturb a running batch", partial(_overlapped, bench), run.unless_torch)
    yield Check("the speed of decoding", partial(_decoding_speed, bench), run.unless_torch)
    yield Check("batches gathered into CUDA's pinned memory", partial(_gathered, bench), run.unless_cuda)
    yield Check("the speed of gathering into CUDA's pinned memory", partial(_gathering_speed, bench), run.unless_cuda)


class _Bench:
    """ResNet on the device, and JPEGs for it. Each is made by the first check that needs it."""

    def __init__(self, run):
        self.run, self.precision = run, "fp16" if run.backend == "cuda" else "fp32"
        self.images, self.batches = (4, 3) if run.quick else (64, 50)
        self.rounds = {"rounds": 2, "seconds": 0.01} if run.quick else {"rounds": 5, "seconds": 0.3}

    @cached_property
    def model(self):
        model = networks.model("resnet", self.run.work, self.run.quick)
        return replace(model, engine="torch", precision=self.precision, max_batch=self.images)

    @cached_property
    def session(self):
        return adapter_class(self.run.backend).open(self.run.device, Limits()).load(self.model)

    @cached_property
    def files(self):
        found = {
            "32 sizes": [_jpeg(size, seed) for seed, size in enumerate(SIZES)],
            "one size": [_jpeg(_USUAL_SIZE, seed) for seed in range(len(SIZES))],
        }
        try:
            decoded(found["one size"][:1], torch.device("cpu"))
        except Unavailable as error:
            raise NotRun(error) from error
        return found

    @property
    def device(self):
        return self.session.jpeg_decoder._device

    def decode(self, files):
        """As the worker does it, from reading the headers on."""
        places, batch = self.session.jpeg_decoder.decode([described(data, _FRAMING) for data in files])
        assert len(places) == len(files), f"the device decoded only {len(places)} of {len(files)} files"
        return batch

    def streamed(self, next_batch):
        """Returns the scores of each batch, with as many in flight as a busy worker has."""
        started, found = deque(), []
        for number in range(self.batches):
            if len(started) == self.session.in_flight:
                found.append(started.popleft()())
            started.append(self.session.start(next_batch(number)))
        return [*found, *(collect() for collect in started)]

    def speeds(self, works):
        """Times work of `batches` batches each. Returns the seconds by round, and the images a second."""
        seconds = in_turns(works, **self.rounds)
        return seconds, {name: self.images * self.batches / statistics.median(each) for name, each in seconds.items()}


def _jpeg(size, seed):
    (pixels,) = ImageInput(name="x", height=size[1], width=size[0]).sample(1, seed)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


def _batch(bench, files, first=0):
    return [files[(first + place) % len(files)] for place in range(bench.images)]


def _resize(bench, files):
    """Returns the images as the device decodes them, and the step that resizes those."""
    images = [each.contiguous() for each in decoded(files, bench.device)]
    geometries = [described(data, _FRAMING).geometry for data in files]
    return images, partial(resized, images, geometries, _FRAMING.height, _FRAMING.width)


def _kernels(work):
    """The kernels and copies that a card runs for `work`. A CPU has none."""
    work()
    with profile() as seen:
        work().cpu()
    return sum(event.device_type == DeviceType.CUDA for event in seen.events())


def _launches(bench):
    found = {}
    for name, files in bench.files.items():
        _, resize = _resize(bench, files)
        whole = _kernels(partial(bench.decode, files))
        found[name] = {"operations": len(launches_of(resize)[0]), "kernels": _kernels(resize), "with decoding": whole}
    detail = "; ".join(
        f"{name}: resizing is {each['operations']} operations and {each['kernels']} kernels on a card, "
        f"{each['with decoding']} with decoding"
        for name, each in found.items()
    )
    assert all(found["32 sizes"][key] == found["one size"][key] for key in ("operations", "kernels")), detail
    return Finding(detail, found)


def _pixels(bench):
    files = bench.files["32 sizes"]
    found = bench.session.jpeg_decoder.download(bench.decode(files))
    own = [Image.fromarray(each.permute(1, 2, 0).cpu().numpy()) for each in _resize(bench, files)[0]]
    resizing, whole = (
        np.abs(found - np.stack([as_pillow_frames_it(image, _FRAMING) for image in images]))
        for images in (own, [Image.open(io.BytesIO(data)) for data in files])
    )
    detail = (
        f"within {resizing.max()} levels of Pillow's resize of the same decoded images; with Pillow's decoding too, "
        f"they differ by {whole.mean():.2f} on average and {whole.max()} at most"
    )
    assert resizing.max() <= _MOST_LEVELS, detail
    return Finding(detail, {"resizing": int(resizing.max()), "mean": whole.mean(), "most": int(whole.max())})


def _overlapped(bench):
    """nvJPEG's hardware has been seen to write into memory that queued kernels were still reading."""
    batches = [_batch(bench, bench.files["32 sizes"], first) for first in range(3)]
    expected = [bench.session.run(bench.decode(files)) for files in batches]
    found = bench.streamed(lambda number: bench.decode(batches[number % 3]))
    return _compared(bench, found, expected)


def _compared(bench, found, expected):
    """`expected` repeats. The same batch through the same kernels must agree as closely as fp32 does."""
    worst = max(relative_difference(scores, expected[number % len(expected)]) for number, scores in enumerate(found))
    detail = f"{len(found)} batches in a stream differ from the same batches run alone by at most {worst:.2g}"
    assert relative_difference(expected[0], expected[1]) > tolerance(), "the images must matter"
    assert worst <= tolerance(), detail
    return Finding(detail, {"difference": worst})


def _decoding_speed(bench):
    def only_decode(files):
        for _ in range(bench.batches):
            bench.decode(files)

    batches = {name: _batch(bench, files) for name, files in bench.files.items()}
    ready = bench.decode(batches["32 sizes"])
    works = {f"decoding {name}": partial(only_decode, files) for name, files in batches.items()}
    works["the model"] = partial(bench.streamed, lambda _: ready)
    works["32 sizes through the model"] = partial(bench.streamed, lambda _: bench.decode(batches["32 sizes"]))
    _, rates = bench.speeds(works)
    lines = [f"{name}: {rate:.0f} images/s" for name, rate in rates.items()]
    return Finding("; ".join([*lines, f"batches of {bench.images} at {bench.precision}"]), rates, RECORDED)


def _filled(make_buffer, pixels):
    buffer = make_buffer(pixels.shape, np.uint8)
    buffer[:] = pixels
    return buffer


def _gathered(bench):
    session, batches = bench.session, [bench.model.input.sample(bench.images, seed) for seed in range(3)]
    assert torch.from_numpy(session.input_buffer(batches[0].shape, np.uint8)).is_pinned(), "the buffer is not pinned"
    expected = [session.run(pixels) for pixels in batches]
    return _compared(bench, bench.streamed(lambda number: _filled(session.input_buffer, batches[number % 3])), expected)


def _gathering_speed(bench):
    """The host's time counts, since the model hides a copy until the worker is the limit."""
    pixels = bench.model.input.sample(bench.images)
    buffers = {"pinned": bench.session.input_buffer, "copied": np.empty}
    spent = {name: [] for name in buffers}

    def work(name):
        started = time.thread_time()
        bench.streamed(lambda _: _filled(buffers[name], pixels))
        spent[name].append(1e6 * (time.thread_time() - started) / (bench.images * bench.batches))

    seconds, rates = bench.speeds({name: partial(work, name) for name in buffers})
    host = {name: statistics.median(each) for name, each in spent.items()}
    lines = [f"{name}: {rates[name]:.0f} images/s, {host[name]:.1f} microseconds of CPU each" for name in buffers]
    lines.append(f"so {ratio(seconds['copied'], seconds['pinned']):.2f} times as fast without the copy")
    return Finding("; ".join(lines), {"images_per_second": rates, "cpu_microseconds": host}, RECORDED)
