"""The GPU's way for pixels: pinned memory, uploads that overlap the batch before, and CUDA graphs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tripod_backends.errors import InferenceFailed
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.tolerance import differs, tolerance

IN_FLIGHT = 2


class _CaptureGate:
    """While a graph is captured, no other thread of the process may use CUDA."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._door = threading.Lock()
        self._users = 0

    @contextmanager
    def using(self) -> Iterator[None]:
        with self._door, self._changed:
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with self._door:
            with self._changed:
                self._changed.wait_for(lambda: self._users == 0)
            yield


GATE = _CaptureGate()


@dataclass(frozen=True, slots=True, kw_only=True)
class _Slot:
    """One batch in flight."""

    pixels: torch.Tensor
    uploaded: torch.Tensor
    scores: torch.Tensor
    done: torch.cuda.Event


class Streamer:
    """Runs only the given batch sizes. A smaller batch is lengthened with whatever the buffer held before."""

    def __init__(
        self, forward: Callable[[torch.Tensor], torch.Tensor], model: Model, device: torch.device, sizes: Sequence[int]
    ) -> None:
        self._forward, self._model, self._sizes = forward, model, sizes
        self._upload, self._compute = torch.cuda.Stream(device), torch.cuda.Stream(device)
        shape = model.input.pixel_shape(max(sizes))
        self._slots = [
            _Slot(
                pixels=torch.zeros(shape, dtype=torch.uint8).pin_memory(),
                uploaded=torch.zeros(shape, dtype=torch.uint8, device=device),
                scores=torch.zeros(shape[0], model.outputs).pin_memory(),
                done=torch.cuda.Event(blocking=True),  # Spinning would take a core from the decoders.
            )
            for _ in range(IN_FLIGHT)
        ]
        self._input = torch.zeros(shape, dtype=torch.uint8, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        torch.cuda.synchronize(device)  # The weights and these buffers were written on the default stream.

    def start(self, batch: Batch) -> Callable[[], Scores]:
        self._slots.reverse()
        slot, count = self._slots[0], len(batch)
        size = next(size for size in self._sizes if size >= count)
        with GATE.using(), torch.inference_mode():
            slot.done.synchronize()
            slot.pixels.numpy()[:count] = batch
            with torch.cuda.stream(self._upload):
                slot.uploaded[:count].copy_(slot.pixels[:count], non_blocking=True)
            self._compute.wait_stream(self._upload)
            with torch.cuda.stream(self._compute):
                if size in self._graphs:
                    graph, output = self._graphs[size]
                    self._input[:size].copy_(slot.uploaded[:size])
                    graph.replay()
                else:
                    output = self._forward(slot.uploaded[:size])
                slot.scores[:count].copy_(output.reshape(size, self._model.outputs)[:count], non_blocking=True)
                slot.done.record(self._compute)

        def collect() -> Scores:
            with GATE.using():
                slot.done.synchronize()
            return slot.scores.numpy()[:count].copy()

        return collect

    def capture(self) -> None:
        """After warm-up. If it raises, the model goes on running eagerly."""
        # A capture silently leaves out work done on the host, so replays are checked on pixels it has not seen.
        samples = {size: self._model.input.sample(size, seed=size) for size in self._sizes}
        expected = {size: self.start(sample)() for size, sample in samples.items()}
        try:
            # The outer context puts the thread's stream back, which a failed capture does not.
            with GATE.capturing(), torch.inference_mode(), torch.cuda.stream(self._compute):
                pool = torch.cuda.graph_pool_handle()
                for size in reversed(self._sizes):
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, pool=pool, stream=self._compute):
                        output = self._forward(self._input[:size])
                    self._graphs[size] = graph, output
            allowed = tolerance(self._model.precision, self._model.input.dtype)
            if any(differs(self.start(sample)(), expected[size], allowed) for size, sample in samples.items()):
                raise InferenceFailed("a replay gave other scores than the model itself")
        except BaseException:
            self._graphs.clear()
            raise
