"""Runs any graph on torch."""

import torch

from tripod_backends.engines.torch_graph.module import GraphModule
from tripod_backends.graph.lowering import lower
from tripod_backends.graph.static import specialise


def program(proto, shape, channels_last=False):
    return lower(specialise(proto, shape), (0, 2, 3, 1) if channels_last else None, for_library=True)


def run(proto, items, dtype=torch.float32, channels_last=False):
    """`items` is a stack of the graph's inputs. Returns the outputs, flattened."""
    module = GraphModule(program(proto, items.shape[1:], channels_last), torch.device("cpu"), dtype)
    with torch.inference_mode():
        return module(torch.tensor(items)).float().numpy()
