"""ONNX Runtime bound to torch's buffers, so that ONNX files get the same upload and normalisation as torch models."""

import numpy as np
import onnx
import torch

from tripod_backends.engines import ort
from tripod_backends.engines.pytorch import Pipeline, TorchSession
from tripod_backends.errors import InferenceFailed, UnsupportedModel
from tripod_backends.model import Model


class _Bound(torch.nn.Module):
    def __init__(self, model: Model, provider: ort.Provider) -> None:
        super().__init__()
        self._model = model
        with ort.translated(f"loading {model.name}", UnsupportedModel):
            self._session = ort.create_session(_source(model), provider)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.is_cuda:
            torch.cuda.current_stream(images.device).synchronize()  # ONNX Runtime computes on a stream of its own.
        with ort.translated(f"running {self._model.name}", InferenceFailed):
            binding = self._session.io_binding()
            place = images.device.type, images.device.index or 0
            image = self._model.input
            binding.bind_input(image.name, *place, np.dtype(image.dtype), tuple(images.shape), images.data_ptr())
            binding.bind_output(self._session.get_outputs()[0].name, "cpu")
            self._session.run_with_iobinding(binding)
            return torch.from_numpy(binding.copy_outputs_to_cpu()[0])


def _source(model: Model) -> str | bytes:
    if model.precision == "fp32" or model.input.dtype == "float16":
        return str(model.onnx_path)
    if model.precision != "fp16":
        raise UnsupportedModel(f"ONNX Runtime cannot run {model.name} at {model.precision}; use --precision fp16")
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return bytes(convert_float_to_float16(onnx.load(str(model.onnx_path)), keep_io_types=True).SerializeToString())


class BoundOrtSession(TorchSession):
    engine = "onnxruntime"

    def __init__(self, model: Model, provider: ort.Provider, device: torch.device, *, max_batch: int) -> None:
        self._provider = provider
        super().__init__(model, device, max_batch=max_batch, streamed=True)

    def _open(self) -> Pipeline:
        return Pipeline(_Bound(self._model, self._provider), self._model.input, self._device)

    def _fixed_batch(self) -> int | None:
        return self._model.fixed_batch

    def _warmed_sizes(self) -> list[int]:
        """One size: a CUDA Conv node plans afresh whenever its shape changes."""
        return [self.max_batch]

    def _try_channels_last(self) -> None:
        """The graph has its own layout."""

    def _try_graphs(self) -> None:
        """torch cannot capture another library's stream."""
