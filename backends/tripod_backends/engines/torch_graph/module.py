"""A lowered program as a torch module. It never waits for the device, so a CUDA graph can capture it."""

from collections import Counter

import torch

from tripod_backends.engines.torch_graph.layers import layer_for
from tripod_backends.engines.torch_graph.tensors import Place, Tensors
from tripod_backends.errors import UnsupportedModel
from tripod_backends.graph.lowering import Program, UnsupportedNodes, lower_file
from tripod_backends.model import Model


def program_for(model: Model) -> Program:
    try:
        return lower_file(model, for_library=True)
    except UnsupportedNodes as error:
        nodes = str(error).split("; ")
        more = f" and {len(nodes) - 3} more" if len(nodes) > 3 else ""
        raise UnsupportedModel(
            f"torch cannot run these nodes of {model.name}: {', '.join(nodes[:3])}{more}; use --engine onnxruntime"
        ) from error


class GraphModule(torch.nn.Module):
    """Runs a program on any number of inputs, joined along their first axis, and gives a row for each."""

    def __init__(self, program: Program, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self._input, self._output, self._place = program.input, program.output, Place(device, dtype)
        writes = Counter(step.y.storage for step in program.steps)
        self._pieced = {
            step.y.storage for step in program.steps if writes[step.y.storage] > 1 or step.y.size < step.y.storage.size
        }
        last_steps = {view.storage: step for step in program.steps for view in (*step.operands, step.y)}
        del last_steps[program.output.storage]
        self._constants = {storage: self._place.put(storage.fill()) for storage in last_steps if storage.fill}
        self._layers = [
            (layer_for(step, self._place), step.y, [storage for storage, last in last_steps.items() if last is step])
            for step in program.steps
        ]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        items = images.to(self._place.dtype).reshape(-1, *self._input.shape)
        tensors = Tensors(len(items), self._place, self._constants, self._pieced)
        tensors.write(self._input, items.permute(0, *(axis + 1 for axis in self._input.order)))
        for layer, result, finished in self._layers:
            tensors.write(result, layer(tensors))
            for storage in finished:
                tensors.drop(storage)
        return tensors.rows(self._output, self._output.size)
