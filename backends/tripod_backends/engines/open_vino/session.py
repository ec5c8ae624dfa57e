"""OpenVINO on the CPU."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import numpy as np
import openvino

from tripod_backends.engines.batches import in_fixed_batches
from tripod_backends.engines.open_vino.bf16 import round_convolutions
from tripod_backends.engines.sharing import Sharing, SharingSession, can_work_alone
from tripod_backends.errors import BackendError, OutOfMemory, UnsupportedModel, brief, means_out_of_memory
from tripod_backends.model import Batch, Model, Scores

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
        if means_out_of_memory(error):
            raise OutOfMemory(f"OpenVINO ran out of memory {doing}; lower --max-batch") from error
        raise otherwise(f"OpenVINO failed {doing}: {brief(error)}") from error


class OpenVinoSession(SharingSession):
    engine = "openvino"

    def __init__(self, model: Model, *, threads: int, max_batch: int) -> None:
        self.precision = model.precision
        with _translated(f"loading {model.name}", UnsupportedModel):
            core = openvino.Core()
            graph = core.read_model(model.onnx_path)
            graph.reshape([model.fixed_batch or -1, *model.input.shape(1)[1:]])
            if model.precision == "bf16":
                round_convolutions(core, graph, model, threads)
            together, alone = _Streams(core, graph, model, threads, 1), None
            if can_work_alone(model, threads, max_batch):
                alone = _Streams(core, graph, model, threads, threads)
                alone.warm(math.ceil(max_batch / threads))
            together.warm(threads - 1 if alone else max_batch)
        sharing = Sharing(threads, together.infer, alone.infer if alone else None)
        super().__init__(model, max_batch, sharing, _translated)


class _Streams:
    """The model compiled for `count` batches at a time, which divide the threads between them."""

    def __init__(self, core: Any, graph: Any, model: Model, threads: int, count: int) -> None:
        self._model, self._count = model, count
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "NUM_STREAMS": count,
            "INFERENCE_PRECISION_HINT": _TYPES[model.precision],
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # The decoders share these cores.
        }
        compiled = core.compile_model(graph, "CPU", options)
        if compiled.get_property("INFERENCE_PRECISION_HINT") != _TYPES[model.precision]:
            raise UnsupportedModel(f"OpenVINO has no {model.precision} on this processor; use --precision fp32")
        self._free: SimpleQueue[Any] = SimpleQueue()
        for _ in range(count):
            self._free.put(compiled.create_infer_request())

    def warm(self, most: int) -> None:
        """Runs every batch size once, since OpenVINO generates kernels for each new size and no request should wait."""
        # OpenVINO's bindings can deadlock if two threads make a process's first call together.
        self.infer(self._model.input.sample(1))
        with ThreadPoolExecutor(self._count) as pool:
            for images in [1] if self._model.fixed_batch else range(min(most, _MOST_AT_ONCE), 0, -1):
                list(pool.map(self.infer, [self._model.input.sample(images)] * self._count))

    def infer(self, batch: Batch) -> Scores:
        if self._model.fixed_batch:
            return in_fixed_batches(self._once, batch, self._model.fixed_batch)
        return np.concatenate(
            [self._once(batch[at : at + _MOST_AT_ONCE]) for at in range(0, len(batch), _MOST_AT_ONCE)]
        )

    def _once(self, batch: Batch) -> Scores:
        request = self._free.get()
        try:
            output = request.infer([self._model.input.tensor(batch)], share_inputs=True)[0]
        finally:
            self._free.put(request)
        return np.asarray(output, np.float32).reshape(len(batch), self._model.outputs)
