"""Runs a model on tensors of another height or width than it was imported for. Runs in a child process, on the CPU."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

import numpy as np

from tripod.models.repository import stamp_of
from tripod.models.variable_model import VariableModel
from tripod_backends import TorchSource, UnsupportedModel
from tripod_backends.toolkit import host

_Run = Callable[[np.ndarray], list[np.ndarray]]
_MOST_OPEN_MODELS = 4


class AnySizeRunner:
    """Runs a model on one tensor at a time, inside the child process."""

    def run(self, model: VariableModel, tensor: bytes, shape: tuple[int, ...]) -> bytes:
        """Returns all of the model's outputs for one image, joined as float32 bytes. Raises `BackendError`."""
        image = np.frombuffer(tensor, np.float32).reshape(1, *shape).astype(model.dtype)
        outputs = _opened(model)(image.repeat(images := model.fixed_batch or 1, axis=0))
        if any(each.size % images for each in outputs):
            raise UnsupportedModel("its outputs are not one for each image")
        return np.concatenate([each.reshape(images, -1)[0] for each in outputs]).astype("<f4").tobytes()


@lru_cache(_MOST_OPEN_MODELS)
def _opened(model: VariableModel) -> _Run:
    return _open_onnx(model) if model.format == "onnx" else _open_torch(model)


def _open_onnx(model: VariableModel) -> _Run:
    import onnx

    from tripod_backends.toolkit.onnx_files import Provider, create_session, repair, translated

    with translated("opening it", UnsupportedModel):
        graph = onnx.load(model.path)
        repair.declare_input(graph, [None] * 4)
        session = create_session(graph.SerializeToString(), Provider(threads=host.compute_threads()))
    name = graph.graph.input[0].name

    def run(batch: np.ndarray) -> list[np.ndarray]:
        with translated("running it", UnsupportedModel):
            return list(session.run(None, {name: batch}))

    return run


def _open_torch(model: VariableModel) -> _Run:
    import torch

    from tripod.models.importers.torch_outputs import selected, wanted_outputs
    from tripod_backends.toolkit.torch_files import open_module, translated

    torch.set_num_threads(host.compute_threads())
    with translated("opening it", UnsupportedModel):
        own = open_module(TorchSource(format=cast(Any, model.format), path=model.path), torch.device("cpu"))
    if not any(now[1:] == then[1:] for now in stamp_of([model.path]) for then in model.stamp):
        raise UnsupportedModel("its file has changed since it was loaded, so it must be loaded again")
    module = selected(own, wanted_outputs(model.output, model.keep_outputs))

    def run(batch: np.ndarray) -> list[np.ndarray]:
        with translated("running it", UnsupportedModel), torch.no_grad():
            outputs = module(torch.from_numpy(batch))
            return [each.float().numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run
