"""ONNX Runtime on torch's stream and buffers, so that its work queues behind an upload as torch's own does."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from tripod_backends.cuda.advice import installed_torch, runtime_mismatch
from tripod_backends.cuda.context import Context
from tripod_backends.engines import ort
from tripod_backends.errors import InferenceFailed, UnsupportedModel
from tripod_backends.model import Model

_PROVIDER = "CUDAExecutionProvider"


def source_for(model: Model) -> str | bytes:
    ort.check_provider(_PROVIDER)
    if model.precision == "bf16":
        raise UnsupportedModel(f"ONNX Runtime cannot run {model.name} at bf16; use --precision fp16 or --engine torch")
    if model.precision == "fp32" or model.input.dtype == "float16":
        return str(model.onnx_path)
    with ort.translated(f"converting {model.name} to fp16", UnsupportedModel):
        from onnxruntime.transformers.float16 import convert_float_to_float16

        return bytes(convert_float_to_float16(onnx.load(str(model.onnx_path)), keep_io_types=True).SerializeToString())


def provider_for(model: Model, context: Context, *, channels_last: bool) -> ort.Provider:
    options = {
        "device_id": str(context.index),
        "user_compute_stream": str(context.compute.cuda_stream),
        "arena_extend_strategy": "kSameAsRequested",
        "cudnn_conv_algo_search": "HEURISTIC",
        "cudnn_conv_use_max_workspace": "0",
        # Without it Conv passes over every tensor-core engine, those for fp16 included.
        "use_tf32": str(int(model.precision == "fp16" or model.input.dtype == "float16")),
        "prefer_nhwc": str(int(channels_last)),
    }
    mismatch = runtime_mismatch(installed_torch(), getattr(onnxruntime, "cuda_version", ""))
    return ort.Provider(name=_PROVIDER, options=options, remedy=mismatch)


class BoundModule(torch.nn.Module):
    """An ONNX Runtime model as a torch module.

    It has a session for each batch size, since a Conv node plans afresh whenever its shape changes.
    """

    def __init__(self, model: Model, source: str | bytes, provider: ort.Provider, arenas: Mapping[int, int]) -> None:
        """Opens a session for each batch size in `arenas`, which gives the bytes that each session may take."""
        super().__init__()
        self._model = model
        self._outputs: dict[int, tuple[list[int], str]] = {}
        self._queued = onnxruntime.RunOptions()
        self._queued.add_run_config_entry("disable_synchronize_execution_providers", "1")
        with ort.translated(f"loading {model.name}", UnsupportedModel):
            self._sessions = {
                images: ort.create_session(
                    source, replace(provider, options={**provider.options, "gpu_mem_limit": str(size_bytes)})
                )
                for images, size_bytes in arenas.items()
            }

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        session, image = self._sessions[len(images)], self._model.input
        place, name = (images.device.type, images.device.index or 0), session.get_outputs()[0].name
        with ort.translated(f"running {self._model.name}", InferenceFailed):
            binding = session.io_binding()
            binding.bind_input(image.name, *place, np.dtype(image.dtype), tuple(images.shape), images.data_ptr())
            if len(images) not in self._outputs:
                self._outputs[len(images)] = _output_of(session, binding, name)
            shape, dtype = self._outputs[len(images)]
            scores = torch.empty(shape, dtype=getattr(torch, dtype), device=images.device)
            binding.bind_output(name, *place, np.dtype(dtype), shape, scores.data_ptr())
            session.run_with_iobinding(binding, self._queued)
        return scores


def _output_of(session: Any, binding: Any, name: str) -> tuple[list[int], str]:
    """Returns the output's shape and type by running the graph once, since a graph need not declare them."""
    binding.bind_output(name, "cpu")
    session.run_with_iobinding(binding)
    (output,) = binding.copy_outputs_to_cpu()
    binding.clear_binding_outputs()
    return list(output.shape), output.dtype.name
