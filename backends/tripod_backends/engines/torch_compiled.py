"""Compiles a lowered graph with Inductor, which fuses bias, residual and activation into single passes.

Inductor is called directly, and not through `torch.compile`. A lowered graph has no control flow for Dynamo to guard,
and a guard that failed would compile again in the middle of a request.
"""

import os
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from tripod_backends.folders import cache_folder

# A pool of compiling processes would take cores from the decoders, and outlive the compilation.
_OPTIONS = {"config_patches": {"compile_threads": 1}}


class CompiledModule(torch.nn.Module):
    """Runs compiled code for the batch sizes of `examples`, and `module` itself for others. They share the weights."""

    def __init__(self, module: torch.nn.Module, examples: Iterable[Tensor]) -> None:
        """Compiles the module for each example. A later input must have the same strides as its example."""
        super().__init__()
        folder = cache_folder().absolute() / "compiled"
        folder.mkdir(parents=True, exist_ok=True)
        # Importing Inductor writes its own default into the first variable, so an existing value means nothing.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder / "triton"))
        self._module = module
        self._compiled = {len(example): _compiled(module, example) for example in examples}

    def forward(self, images: Tensor) -> Tensor:
        run = self._compiled.get(len(images), self._module.forward)
        # The trace counts its offsets from the start of the input's storage, where a later part of a batch is not.
        return run(images.clone() if images.storage_offset() else images)


def _compiled(module: torch.nn.Module, example: Tensor) -> Callable[[Tensor], Tensor]:
    from torch._inductor import standalone_compile

    # Among its warnings, Inductor advises TF32, which Tripod turns off on purpose.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        traced = make_fx(lambda images: (module.forward(images),), tracing_mode="fake", _allow_non_fake_inputs=True)
        graph = traced(example)
        weights = _lift_weights(graph)
        run = standalone_compile(graph, [*weights, example], dynamic_shapes="from_example_inputs", options=_OPTIONS)
    return lambda images: run(*weights, images)[0]


def _lift_weights(module: torch.fx.GraphModule) -> list[Tensor]:
    """Turns the graph's constants into its first arguments, and returns them.

    As constants they would be written into the cache, and be loaded from it as a second copy for each batch size.
    """
    graph, weights = module.graph, {}
    (images,) = graph.find_nodes(op="placeholder")
    arguments: dict[str, torch.fx.Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        if (name := node.target) not in arguments:
            weights[name] = getattr(module, name)
            with graph.inserting_before(images):
                arguments[name] = graph.placeholder(f"weight_{len(arguments)}")
        node.replace_all_uses_with(arguments[name])
        graph.erase_node(node)
    for name in weights:
        delattr(module, name)
    graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    return list(weights.values())
