"""Opens each kind of torch source as a module that maps images to scores."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from tripod_backends.engines.checkpoints import module_from_checkpoint
from tripod_backends.engines.hub_modules import open_transformers
from tripod_backends.errors import UnsupportedModel
from tripod_backends.model import TorchSource


class Classifier(torch.nn.Module):
    """Unwraps the tuples, dicts and result objects in which models return their scores."""

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.training = False

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return scores_in(self.inner(images))


class Tapped(Classifier):
    """A classifier that appends the input of one layer to its scores, as the embedding."""

    def __init__(self, inner: torch.nn.Module, layer: str) -> None:
        super().__init__(inner)
        self._seen: list[torch.Tensor] = []
        inner.get_submodule(layer).register_forward_pre_hook(lambda _, inputs: self._seen.append(inputs[0]))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        try:
            return torch.cat([super().forward(images).flatten(1), pooled(self._seen[-1])], 1)
        finally:
            self._seen.clear()


def pooled(features: torch.Tensor) -> torch.Tensor:
    """Returns one vector for each image, by averaging tokens or a feature map. A vector stays as it is."""
    return features if features.ndim == 2 else features.mean(1 if features.ndim == 3 else (2, 3))


def scores_in(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        return output
    if isinstance(output, Mapping) and output:
        return scores_in(output["logits"] if "logits" in output else next(iter(output.values())))
    if isinstance(output, tuple | list) and output:
        return scores_in(output[0])
    raise UnsupportedModel(
        f"the model returns {type(output).__name__}, not a tensor of scores; export it with its head"
    )


def open_module(source: TorchSource, device: torch.device, notes: list[str] | None = None) -> torch.nn.Module:
    """Returns the model on `device`, in evaluation mode. A hub model's unused tensors are added to `notes`."""
    if source.format == "torchscript":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", (DeprecationWarning, FutureWarning))
            # Loading straight onto the device also moves constants, which Module.to() misses or asserts on.
            script: torch.nn.Module = torch.jit.load(source.path, map_location=device)
        return script.eval()
    if source.format == "export":
        from torch.export.passes import move_to_device_pass

        # The pass rewrites devices written into the graph too. An exported module refuses eval().
        return move_to_device_pass(torch.export.load(source.path), device).module()
    module = _eager_module(source, [] if notes is None else notes).eval().float().to(device)
    return Tapped(module, source.features) if source.features else module


def _eager_module(source: TorchSource, notes: list[str]) -> torch.nn.Module:
    module: torch.nn.Module
    if source.format == "transformers":
        module = open_transformers(source.path, notes)
    elif source.format == "timm":
        import timm

        module = timm.create_model(f"local-dir:{source.path}", pretrained=True)
    else:
        module = module_from_checkpoint(source.path, source.architecture or "")
    return module
