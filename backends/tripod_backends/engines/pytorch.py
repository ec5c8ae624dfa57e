"""torch on one device. The code is the same for the CPU and a GPU."""

from collections.abc import Sequence

import numpy as np
import torch

from tripod_backends.engines.batches import check_batch, padded
from tripod_backends.engines.torch_errors import translated
from tripod_backends.engines.torch_graph.module import GraphModule
from tripod_backends.engines.torch_jpegs import TorchJpegDecoder
from tripod_backends.engines.torch_modules import Classifier, open_module
from tripod_backends.errors import (
    InferenceFailed,
    Unavailable,
    UnsupportedModel,
)
from tripod_backends.graph.lowering import Program
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.seam import Session

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Pipeline:
    """A torch module on a device, with the steps that make its input. Pixels are normalised on the device."""

    def __init__(
        self,
        module: torch.nn.Module,
        model: Model,
        device: torch.device,
        *,
        fixed_batch: int | None,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
    ) -> None:
        """Prepares the module's input. `dtype`, if given, replaces the type of a float input."""
        self.module: torch.nn.Module = Classifier(module)
        self.model, self.device, self.fixed_batch, self.channels_last = model, device, fixed_batch, channels_last
        image = model.input
        self._dtype = dtype if dtype and image.dtype != "uint8" else getattr(torch, image.dtype)
        self._scale = torch.tensor(image.scale, dtype=torch.float32).to(device)
        self._bias = torch.tensor(image.bias, dtype=torch.float32).to(device)

    def new_input(self, images: int) -> torch.Tensor:
        order = torch.channels_last if self.channels_last else torch.contiguous_format
        return torch.empty(self.model.input.shape(images), dtype=self._dtype, device=self.device, memory_format=order)

    def fill(self, tensor: torch.Tensor, batch: torch.Tensor) -> None:
        """Makes `tensor` the module's input for the pixels, or the ready tensor, in `batch`."""
        image = self.model.input
        if batch.dtype == torch.uint8:
            batch = torch.addcmul(self._bias, batch.flip(3) if image.bgr else batch, self._scale)
            if image.layout == "nchw":
                batch = batch.permute(0, 3, 1, 2)
        tensor.copy_(batch.round().clamp(0, 255) if image.dtype == "uint8" else batch)

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        """Runs the module. With a `fixed_batch`, the number of images must be a multiple of it."""
        parts = tensor.split(self.fixed_batch) if self.fixed_batch else [tensor]
        scores = [self.module.forward(part).reshape(len(part), self.model.outputs) for part in parts]
        return (torch.cat(scores) if len(scores) > 1 else scores[0]).float()

    def compile(self, sizes: Sequence[int]) -> None:
        """Compiles the module for batches of these sizes. The module must be a lowered graph."""
        from tripod_backends.engines.torch_compiled import CompiledModule

        # The error is `Unavailable` because the host is the usual cause, and the next start should try again.
        try:
            with translated(f"compiling {self.model.name}", Unavailable):
                counts = [self.fixed_batch] if self.fixed_batch else sizes
                self.module = CompiledModule(self.module, map(self.new_input, counts))
        except Unavailable as error:
            raise Unavailable(
                f"{error}; compiling needs a writable TRIPOD_CACHE_DIR, a C compiler and Python's headers "
                "(apt-get install gcc python3-dev)"
            ) from error

    @torch.inference_mode()
    def run(self, batch: Batch) -> Scores:
        """Runs a batch without overlapping any step, and returns its scores."""
        whole = padded(batch, self.fixed_batch or 1)
        tensor = self.new_input(len(whole))
        self.fill(tensor, torch.from_numpy(np.require(whole, requirements=["C", "W"])).to(self.device))
        return self.forward(tensor).cpu().numpy()[: len(batch)].copy()


def module_pipeline(model: Model, device: torch.device) -> Pipeline:
    """Returns a pipeline that runs the model's own torch module."""
    assert model.torch is not None
    dtype = None if model.precision == "fp32" else _DTYPES[model.precision]
    with translated(f"loading {model.name}", UnsupportedModel):
        module = open_module(model.torch, device)
        module = module.to(dtype) if dtype else module
        return Pipeline(module, model, device, fixed_batch=model.torch_fixed_batch, dtype=dtype)


def graph_pipeline(model: Model, program: Program, device: torch.device) -> Pipeline:
    """Returns a pipeline that runs the model's lowered ONNX form."""
    dtype, channels_last = _DTYPES[model.precision], model.input.layout == "nchw"
    with translated(f"loading {model.name}", UnsupportedModel):
        module = GraphModule(program, device, dtype)
        return Pipeline(module, model, device, fixed_batch=model.fixed_batch, dtype=dtype, channels_last=channels_last)


class TorchSession(Session):
    """A torch session that runs one batch at a time, at any size, as suits a CPU."""

    engine = "torch"

    def __init__(self, pipeline: Pipeline, *, max_batch: int) -> None:
        self._pipeline, self._model = pipeline, pipeline.model
        self.max_batch, self.precision = max_batch, pipeline.model.precision
        self.jpeg_decoder = TorchJpegDecoder(self._model.input, pipeline.device)
        with translated(f"warming {self._model.name}", UnsupportedModel):
            # TorchScript profiles its first runs and optimises after them.
            for images in [max_batch, 1] * 2:
                pipeline.run(self._model.input.sample(images))

    def run(self, batch: Batch | torch.Tensor) -> Scores:
        batch = batch.numpy() if isinstance(batch, torch.Tensor) else batch
        check_batch(self._model, batch, self.max_batch)
        with translated(f"running {self._model.name}", InferenceFailed):
            return self._pipeline.run(batch)

    def close(self) -> None:
        del self._pipeline
