"""torch on one device. The code is the same for the CPU and a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tripod_backends.engines.batches import check_batch, in_fixed_batches, padded
from tripod_backends.engines.torch_modules import Classifier, open_module
from tripod_backends.errors import BackendError, DeviceLost, InferenceFailed, OutOfMemory, UnsupportedModel, brief
from tripod_backends.model import Batch, ImageInput, Model, Scores
from tripod_backends.seam import Session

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
    """Host pixels to device scores. Pixels are uploaded as uint8 and normalised on the device."""

    def __init__(self, module: torch.nn.Module, image: ImageInput, device: torch.device) -> None:
        self._classifier = Classifier(module)
        self._image = image
        self._device = device
        self._scale = torch.tensor(image.scale).to(device)
        self._bias = torch.tensor(image.bias).to(device)

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(self._device)
        if batch.dtype == torch.uint8:
            batch = (batch.flip(3) if self._image.bgr else batch).float() * self._scale + self._bias
            if self._image.layout == "nchw":
                # Models that call view() assume this memory order.
                batch = batch.permute(0, 3, 1, 2).contiguous()
        if self._image.dtype == "uint8":
            batch = batch.round().clamp(0, 255)
        return self._classifier.forward(batch.to(getattr(torch, self._image.dtype))).float()


def buckets(max_batch: int) -> list[int]:
    """The batch sizes that are warmed: powers of two, and the largest."""
    return sorted({max_batch, *(1 << power for power in range(max_batch.bit_length()))})


class TorchSession(Session):
    engine = "torch"

    def __init__(self, model: Model, device: torch.device, *, max_batch: int) -> None:
        """Halves `max_batch` until a batch fits in the device's memory."""
        assert model.torch is not None
        self._model = model
        with translated(f"loading {model.name}", UnsupportedModel):
            self._pipeline = Pipeline(open_module(model.torch, device), model.input, device)
        while True:
            self.max_batch = max_batch
            # cuDNN plans each new shape when it first meets it, so a GPU sees only warmed sizes.
            self._buckets = buckets(max_batch) if device.type == "cuda" else []
            try:
                self._warm()
            except OutOfMemory:
                if max_batch == 1:
                    raise
                max_batch //= 2
            else:
                return

    def _warm(self) -> None:
        with translated(f"warming {self._model.name}", UnsupportedModel):
            # TorchScript profiles its first runs and optimises after them.
            for images in [*reversed(self._buckets or [1, self.max_batch])] * 2:
                self._run(self._model.input.sample(images))

    def run(self, batch: Batch) -> Scores:
        check_batch(self._model, batch, self.max_batch)
        with translated(f"running {self._model.name}", InferenceFailed):
            return self._run(batch)

    def _run(self, batch: Batch) -> Scores:
        if self._model.torch_fixed_batch:
            return in_fixed_batches(self._infer, batch, self._model.torch_fixed_batch)
        size = next((size for size in self._buckets if size >= len(batch)), len(batch))
        return self._infer(padded(batch, size))[: len(batch)]

    def _infer(self, batch: Batch) -> Scores:
        with torch.inference_mode():
            scores = self._pipeline(torch.from_numpy(np.require(batch, requirements="CW")))
            return scores.reshape(len(batch), self._model.outputs).cpu().numpy().copy()

    def close(self) -> None:
        del self._pipeline
