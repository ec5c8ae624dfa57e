"""torch on one device. The code is the same for the CPU and a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tripod_backends.engines.batches import check_batch, in_fixed_batches
from tripod_backends.engines.streaming import GATE, IN_FLIGHT, Streamer
from tripod_backends.engines.torch_modules import Classifier, open_module
from tripod_backends.errors import BackendError, DeviceLost, InferenceFailed, OutOfMemory, UnsupportedModel, brief
from tripod_backends.model import Batch, ImageInput, Model, Scores
from tripod_backends.seam import Session
from tripod_backends.tolerance import differs, tolerance

_DTYPES = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}
_CUDA_OUT_OF_MEMORY = 2
# The errors after which CUDA's documentation requires a new process, with ECC (214) and unknown (999) errors.
_CUDA_STICKY = frozenset({214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911, 999})


@contextmanager
def translated(doing: str, otherwise: type[BackendError]) -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        code = getattr(error, "error_code", None)
        if code in _CUDA_STICKY:
            raise DeviceLost(f"CUDA error {code} {doing}: {brief(error)}") from error
        if (
            isinstance(error, torch.OutOfMemoryError | MemoryError)
            or code == _CUDA_OUT_OF_MEMORY
            or "ALLOC_FAILED" in str(error)
        ):
            raise OutOfMemory(f"torch ran out of memory {doing}; raise --memory-limit or lower --max-batch") from error
        raise otherwise(f"torch failed {doing}: {brief(error)}") from error


class Pipeline:
    """Pixels to scores, on the device. Pixels are uploaded as uint8 and normalised there."""

    def __init__(
        self, module: torch.nn.Module, image: ImageInput, device: torch.device, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` replaces the type of a float input."""
        self.module = Classifier(module)
        self.channels_last = False
        self._image = image
        self._device = device
        self._dtype = dtype if dtype and image.dtype != "uint8" else getattr(torch, image.dtype)
        self._scale = torch.tensor(image.scale).to(device)
        self._bias = torch.tensor(image.bias).to(device)

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(self._device)
        if batch.dtype == torch.uint8:
            batch = (batch.flip(3) if self._image.bgr else batch).float() * self._scale + self._bias
            if self._image.layout == "nchw":
                batch = batch.permute(0, 3, 1, 2)
        if self._image.dtype == "uint8":
            batch = batch.round().clamp(0, 255)
        order = torch.channels_last if self.channels_last else torch.contiguous_format
        return self.module.forward(batch.to(self._dtype).contiguous(memory_format=order)).float()


def buckets(max_batch: int) -> list[int]:
    """The batch sizes that are warmed: powers of two, and the largest."""
    return sorted({max_batch, *(1 << power for power in range(max_batch.bit_length()))})


class TorchSession(Session):
    engine = "torch"

    def __init__(self, model: Model, device: torch.device, *, max_batch: int, streamed: bool = False) -> None:
        """`streamed` takes the GPU's fast path. Halves `max_batch` until a batch fits in the device's memory."""
        self._model, self._device = model, device
        self._streamer: Streamer | None = None
        self.precision = model.precision
        self.notes = []
        with translated(f"loading {model.name}", UnsupportedModel):
            self._pipeline = self._open()
        if streamed:
            self._try_channels_last()
        while True:
            self.max_batch = max_batch
            # cuDNN plans each new shape when it first meets it, so a GPU sees only warmed sizes.
            self._sizes = self._warmed_sizes() if streamed else []
            try:
                self._warm(streamed and not self._fixed_batch())
                break
            except OutOfMemory:
                if max_batch == 1:
                    raise
                self._streamer, max_batch = None, max_batch // 2
        self._try_graphs()

    def _open(self) -> Pipeline:
        assert self._model.torch is not None
        module, dtype = open_module(self._model.torch, self._device), _DTYPES[self._model.precision]
        return Pipeline(module.to(dtype) if dtype else module, self._model.input, self._device, dtype)

    def _fixed_batch(self) -> int | None:
        return self._model.torch_fixed_batch

    def _warmed_sizes(self) -> list[int]:
        return buckets(self.max_batch)

    def _try_channels_last(self) -> None:
        """Tensor cores want it, and they are used below fp32 only. A model that calls view() may refuse it."""
        if self._model.precision == "fp32" or self._model.input.layout != "nchw":
            return
        pipeline, sample = self._pipeline, self._model.input.sample(self._fixed_batch() or 2)
        with translated(f"warming {self._model.name}", UnsupportedModel):
            expected = self._infer(sample)
        try:
            with translated("with channels last", InferenceFailed):
                pipeline.channels_last = True
                pipeline.module.to(memory_format=torch.channels_last)
                if differs(self._infer(sample), expected, tolerance(self._model.precision)):
                    raise InferenceFailed("its scores change with channels last")
        except InferenceFailed as error:
            self.notes = [*self.notes, f"runs channels first, because {error}"]
            pipeline.channels_last = False
            pipeline.module.to(memory_format=torch.contiguous_format)

    def _warm(self, streamed: bool) -> None:
        with translated(f"warming {self._model.name}", UnsupportedModel):
            if streamed:
                self._streamer = Streamer(self._pipeline, self._model, self._device, self._sizes)
                self.in_flight = IN_FLIGHT
            # TorchScript profiles its first runs and optimises after them.
            for images in [*reversed(self._sizes or [1, self.max_batch])] * 2:
                self._start(self._model.input.sample(images))()

    def _try_graphs(self) -> None:
        try:
            with translated("capturing them", InferenceFailed):
                if self._streamer:
                    self._streamer.capture()
        except (InferenceFailed, OutOfMemory) as error:
            self.notes = [*self.notes, f"runs eagerly, without CUDA graphs, because {error}"]

    def run(self, batch: Batch) -> Scores:
        return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Scores]:
        check_batch(self._model, batch, self.max_batch)
        with translated(f"running {self._model.name}", InferenceFailed):
            collect = self._start(batch)

        def translated_collect() -> Scores:
            with translated(f"running {self._model.name}", InferenceFailed):
                return collect()

        return translated_collect

    def _start(self, batch: Batch) -> Callable[[], Scores]:
        if self._streamer and batch.dtype == np.uint8:
            return self._streamer.start(batch)
        size = self._fixed_batch() or next((size for size in self._sizes if size >= len(batch)), None)
        scores = in_fixed_batches(self._infer, batch, size)
        return lambda: scores

    def _infer(self, batch: Batch) -> Scores:
        with GATE.using(), torch.inference_mode():
            scores = self._pipeline(torch.from_numpy(np.require(batch, requirements=["C", "W"])))
            return scores.reshape(len(batch), self._model.outputs).cpu().numpy().copy()

    def close(self) -> None:
        self._streamer = None
        del self._pipeline
