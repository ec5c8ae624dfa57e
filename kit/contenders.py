"""Engines that go from pixels on the host to scores on the host. Each is timed in a process of its own.

cuDNN's plans are cached for each thread, and whoever came second would take the first's without a search.
"""

import time
from collections import deque
from dataclasses import replace

import torch

from kit import networks
from tripod_backends import Limits
from tripod_backends.registry import adapter_class

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


def on_device(network, device, precision):
    """Channels-last, but for a card at fp32: without TF32 that uses no tensor core, and cuDNN prefers planes."""
    torch.backends.cudnn.allow_tf32 = False
    order = torch.contiguous_format if (device, precision) == ("cuda", "fp32") else torch.channels_last
    return network.to(device, DTYPES[precision], memory_format=order), order


class Tripod:
    def __init__(self, run, model, *, variant=None, device=None):
        """`device` is found again here, where fewer cards may be visible and its id another."""
        kind, selector = adapter_class(device.backend if device else run.backend), run.backend
        if device:
            selector = next(each.id for each in kind.devices() if replace(each, id=device.id) == device)
        adapter = kind.open(selector, Limits(share=0.25))
        self._session = adapter.load(replace(model, variant=variant))
        assert self._session.max_batch == model.max_batch, f"the device has room for only {self._session.max_batch}"
        self.notes = [self._session.engine, *self._session.notes]

    def run(self, pixels, batches):
        started = deque()
        for _ in range(batches):
            if len(started) == self._session.in_flight:
                started.popleft()()
            started.append(self._session.start(pixels))
        return [collect() for collect in started][-1]


class PlainTorch:
    """At its best: cuDNN's search, pinned uint8 uploads, and a CUDA graph that includes normalising."""

    notes = ()

    def __init__(self, run, model, *, device, graphs):
        torch.backends.cudnn.benchmark = True
        self._module, self._order = on_device(networks.module(model.name, run.quick), device, model.precision)
        self._device, self._dtype, self._uses_graphs, self._graphs = device, DTYPES[model.precision], graphs, {}
        self._scale, self._bias = (torch.tensor(each, device=device) for each in (model.input.scale, model.input.bias))

    def _forward(self, pixels):
        images = torch.addcmul(self._bias, pixels, self._scale).permute(0, 3, 1, 2)
        return self._module(images.to(self._dtype).contiguous(memory_format=self._order)).float()

    def _capture(self, pixels):
        pinned = torch.from_numpy(pixels).pin_memory()
        uploaded, graph, stream = pinned.to(self._device, copy=True), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._forward(uploaded)
        with torch.cuda.graph(graph, pool=None, stream=stream):
            scores = self._forward(uploaded)
        return pinned, uploaded, graph, stream, scores

    @torch.inference_mode()
    def run(self, pixels, batches):
        if not self._uses_graphs:
            return [self._forward(torch.from_numpy(pixels)) for _ in range(batches)][-1].numpy()
        if len(pixels) not in self._graphs:
            self._graphs[len(pixels)] = self._capture(pixels)
        pinned, uploaded, graph, stream, scores = self._graphs[len(pixels)]
        for _ in range(batches):
            pinned.numpy()[:] = pixels
            with torch.cuda.stream(stream):
                uploaded.copy_(pinned, non_blocking=True)
                graph.replay()
            stream.synchronize()
            found = scores.cpu().numpy()
        return found


_own = {}


def enter(kind, run, model, options):
    _own.update(engine=globals()[kind](run, model, **options), image=model.input)
    return list(_own["engine"].notes)


def scores(images):
    return _own["engine"].run(_own["image"].sample(images), 1)


def seconds_per_batch(images, seconds):
    """One batch shows how many fill the time."""
    engine, pixels, batches = _own["engine"], _own["image"].sample(images), 1
    for _ in range(2):
        started = time.perf_counter()
        engine.run(pixels, batches)
        each = (time.perf_counter() - started) / batches
        batches = max(2, round(seconds / each))
    return each
