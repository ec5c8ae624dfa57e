"""Opens each kind of torch source as a module that maps images to scores."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from tripod_backends.engines.checkpoints import module_from_checkpoint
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


def open_module(source: TorchSource, device: torch.device) -> torch.nn.Module:
    """The model on `device`, in evaluation mode."""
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
    return _eager_module(source).eval().float().to(device)


def _eager_module(source: TorchSource) -> torch.nn.Module:
    module: torch.nn.Module
    if source.format == "transformers":
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        module, report = transformers.AutoModelForImageClassification.from_pretrained(
            source.path, trust_remote_code=False, local_files_only=True, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise UnsupportedModel(
                f"the checkpoint has no weights for {', '.join(missing[:4])}, so its answers would be random; "
                "use a checkpoint that was fine-tuned for image classification"
            )
    elif source.format == "timm":
        import timm

        module = timm.create_model(f"local-dir:{source.path}", pretrained=True)
    else:
        module = module_from_checkpoint(source.path, source.architecture or "")
    return module
