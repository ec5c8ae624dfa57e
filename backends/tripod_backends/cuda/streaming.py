"""Runs batches on a card: from pinned memory, with each upload overlapping the batch before, as CUDA graphs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch

from tripod_backends.cuda.capture import Graphs, capture
from tripod_backends.cuda.capture_lock import CAPTURE_LOCK
from tripod_backends.cuda.context import Context
from tripod_backends.engines.batches import check_batch
from tripod_backends.engines.pytorch import Pipeline
from tripod_backends.engines.torch_errors import translated
from tripod_backends.engines.torch_jpegs import TorchJpegDecoder
from tripod_backends.errors import InferenceFailed, OutOfMemory, UnsupportedModel
from tripod_backends.model import Batch, Scores
from tripod_backends.seam import Session
from tripod_backends.tolerance import differs, tolerance


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class _Slot:
    """The buffers of one batch in flight. `pinned` and `uploaded` are bytes, large enough for float32 images."""

    pinned: torch.Tensor
    uploaded: torch.Tensor
    scores: torch.Tensor
    done: torch.cuda.Event

    def holds(self, batch: Batch | torch.Tensor) -> bool:
        """Returns whether the batch was gathered straight into this slot's pinned memory."""
        return (
            isinstance(batch, np.ndarray) and batch.flags.c_contiguous and batch.ctypes.data == self.pinned.data_ptr()
        )


class StreamedSession(Session):
    """A session on a card.

    It runs only the batch sizes that it warmed, since cuDNN plans each new size. A smaller batch is padded with copies
    of its first image.
    """

    in_flight = 2

    def __init__(self, pipeline: Pipeline, context: Context, *, engine: str, sizes: Sequence[int]) -> None:
        self._pipeline, self._context, self._model = pipeline, context, pipeline.model
        self.engine, self.precision, self.max_batch = engine, self._model.precision, max(sizes)
        part = pipeline.fixed_batch or 1
        self._sizes = sorted({math.ceil(size / part) * part for size in sizes})
        self._graphs: Graphs = {}
        image = self._model.input
        self.jpeg_decoder = TorchJpegDecoder(image, context.device, context.decoding)
        with translated(f"warming {self._model.name}", UnsupportedModel):
            self._input = pipeline.new_input(self._sizes[-1])
            self._free = [self._new_slot() for _ in range(self.in_flight)]
            torch.cuda.synchronize(context.device)  # The weights were written on the default stream.
            pixels = image.sample(self.max_batch)
            try:
                # TorchScript profiles its first runs and optimises after them.
                for images in sorted(sizes, reverse=True) * 2:
                    self._start(pixels[:images])()
                self._start(image.tensor(pixels[:1]))()
            except BaseException:
                self.close()
                raise

    def _new_slot(self) -> _Slot:
        size_bytes = 4 * math.prod(self._model.input.shape(self.max_batch))
        return _Slot(
            pinned=torch.empty(size_bytes, dtype=torch.uint8).pin_memory(),
            uploaded=torch.empty(size_bytes, dtype=torch.uint8, device=self._context.device),
            scores=torch.empty(self.max_batch, self._model.outputs).pin_memory(),
            done=torch.cuda.Event(blocking=True),  # Spinning would take a core from the decoders.
        )

    def capture(self) -> str | None:
        """Switches the session to CUDA graphs. Returns the reason if the model has to stay eager."""
        # A capture silently leaves out work done on the host, so replays are checked on pixels it has not seen.
        pixels = self._model.input.sample(self.max_batch, seed=1)
        samples = [pixels[-size:] for size in self._sizes]
        expected = [self.run(sample) for sample in samples]
        self.run(self._model.input.sample(self.max_batch, seed=2))
        try:
            self._graphs = capture(self._pipeline, self._input, self._sizes, self._context.compute)
        except (InferenceFailed, OutOfMemory) as error:
            return str(error)
        allowed = tolerance(self._model.precision, self._model.input.dtype)
        if any(differs(self.run(sample), scores, allowed) for sample, scores in zip(samples, expected, strict=True)):
            self._drop_graphs()
            return "a replay gave other scores than the model itself"
        return None

    def _drop_graphs(self) -> None:
        with CAPTURE_LOCK.alone():  # It frees workspaces that an eager model may be about to use.
            self._graphs.clear()

    def input_buffer(self, shape: tuple[int, ...], dtype: type[np.uint8 | np.float32]) -> Batch:
        """Returns a free slot's pinned memory, which `start` uploads without copying it first."""
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if not self._free or size_bytes > len(self._free[-1].pinned):
            return super().input_buffer(shape, dtype)  # `start` says what is wrong with such a batch.
        return self._free[-1].pinned.numpy()[:size_bytes].view(dtype).reshape(shape)

    def run(self, batch: Batch) -> Scores:
        return self.start(batch)()

    def start(self, batch: Batch | torch.Tensor) -> Callable[[], Scores]:
        """Begins a batch. A batch that is a tensor holds pixels from this session's `jpeg_decoder`."""
        if not isinstance(batch, torch.Tensor):
            check_batch(self._model, batch, self.max_batch)
        doing = f"running {self._model.name}"
        with translated(doing, InferenceFailed):
            return translated(doing, InferenceFailed)(self._start(batch))

    def _start(self, batch: Batch | torch.Tensor) -> Callable[[], Scores]:
        with ExitStack() as taken:
            slot = taken.enter_context(self._slot(batch))
            with CAPTURE_LOCK.using(), torch.inference_mode():
                self._enqueue(batch if isinstance(batch, torch.Tensor) else self._upload(batch, slot), slot)
            held = taken.pop_all()

        def collect() -> Scores:
            with held, CAPTURE_LOCK.using():
                slot.done.synchronize()
                # Naming `batch` here keeps its memory from the decoder until the model has read it.
                return slot.scores.numpy()[: len(batch)].copy()

        return collect

    @contextmanager
    def _slot(self, batch: Batch | torch.Tensor) -> Iterator[_Slot]:
        """Lends out a free slot for one batch.

        A failed batch may leave work queued on its slot, which is safe because the next batch is queued behind it on
        the same streams.
        """
        if not self._free:
            raise InferenceFailed(f"{self._model.name} has {self.in_flight} batches in flight; collect one first")
        # The collecting thread may have freed another slot since `input_buffer` gave one out.
        slot = next((each for each in self._free if each.holds(batch)), self._free[-1])
        self._free.remove(slot)
        try:
            yield slot
        finally:
            self._free.append(slot)

    def _upload(self, batch: Batch, slot: _Slot) -> torch.Tensor:
        dtype = torch.uint8 if batch.dtype == np.uint8 else torch.float32
        pinned, uploaded = (each[: batch.nbytes].view(dtype).view(batch.shape) for each in (slot.pinned, slot.uploaded))
        if not slot.holds(batch):
            pinned.numpy()[:] = batch
        with torch.cuda.stream(self._context.upload):
            uploaded.copy_(pinned, non_blocking=True)
        self._context.compute.wait_stream(self._context.upload)
        return uploaded

    def _enqueue(self, uploaded: torch.Tensor, slot: _Slot) -> None:
        count, compute = len(uploaded), self._context.compute
        size = next(size for size in self._sizes if size >= count)
        with torch.cuda.stream(compute):
            self._pipeline.fill(self._input[:count], uploaded)
            if count < size:
                self._input[count:size].copy_(self._input[:1])
            if size in self._graphs:
                graph, scores = self._graphs[size]
                graph.replay()
            else:
                scores = self._pipeline.forward(self._input[:size])
            slot.scores[:count].copy_(scores[:count], non_blocking=True)
            slot.done.record(compute)

    def close(self) -> None:
        # The buffers go back to the default stream's pool, which knows nothing of work queued on the others.
        with suppress(RuntimeError):  # A dead context has none.
            torch.cuda.synchronize(self._context.device)
        self._drop_graphs()
        del self._pipeline, self._input, self._free
