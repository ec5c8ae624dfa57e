"""OpenVINO on the CPU."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tripod_backends.engines.batches import check_batch, in_fixed_batches
from tripod_backends.errors import BackendError, InferenceFailed, OutOfMemory, UnsupportedModel, brief
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.seam import Session

# Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402

_TYPES = {"fp32": openvino.Type.f32, "bf16": openvino.Type.bf16}
# Every size up to this is warmed, which takes time in proportion to its square. Larger batches run in parts.
_MOST_AT_ONCE = 8


@contextmanager
def _translated(doing: str, otherwise: type[BackendError]) -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or "Failed to allocate" in str(error):
            raise OutOfMemory(f"OpenVINO ran out of memory {doing}; lower --max-batch") from error
        raise otherwise(f"OpenVINO failed {doing}: {brief(error)}") from error


class OpenVinoSession(Session):
    engine = "openvino"

    def __init__(self, model: Model, *, threads: int, max_batch: int) -> None:
        self.max_batch, self.precision, self._model = max_batch, model.precision, model
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": _TYPES[model.precision],
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # The decoders share these cores.
        }
        with _translated(f"loading {model.name}", UnsupportedModel):
            core = openvino.Core()
            graph = core.read_model(model.onnx_path)
            graph.reshape([model.fixed_batch or -1, *model.input.shape(1)[1:]])
            compiled = core.compile_model(graph, "CPU", options)
            if compiled.get_property("INFERENCE_PRECISION_HINT") != _TYPES[model.precision]:
                raise UnsupportedModel(f"OpenVINO has no {model.precision} on this processor; use --precision fp32")
            self._request = compiled.create_infer_request()
            # Kernels are generated for each new batch size, and a request must not be the first to bring one.
            for images in [1] if model.fixed_batch else range(min(max_batch, _MOST_AT_ONCE), 0, -1):
                self.run(model.input.sample(images))

    def run(self, batch: Batch) -> Scores:
        check_batch(self._model, batch, self.max_batch)
        with _translated(f"running {self._model.name}", InferenceFailed):
            if self._model.fixed_batch:
                return in_fixed_batches(self._infer, batch, self._model.fixed_batch)
            starts = range(0, len(batch), _MOST_AT_ONCE)
            return np.concatenate([self._infer(batch[start : start + _MOST_AT_ONCE]) for start in starts])

    def _infer(self, batch: Batch) -> Scores:
        output = self._request.infer([self._model.input.tensor(batch)], share_inputs=True)[0]
        return np.asarray(output, np.float32).reshape(len(batch), self._model.outputs)

    def close(self) -> None:
        del self._request
