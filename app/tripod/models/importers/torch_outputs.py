"""Picks outputs from the tuple that a torch model returns. torch gives them no names, so Triton's stand in."""

from collections.abc import Mapping, Sequence

import torch

from tripod.models.triton import TORCH_SCORES, position_in, positions_of, torch_name
from tripod_backends import UnsupportedModel
from tripod_backends.toolkit.torch_files import Classifier


def wanted_outputs(output: str | None, kept: Sequence[str]) -> dict[str, int]:
    """Maps the name of each output to serve to its position in the model's tuple, with the scores first.

    `output` and `kept` are the settings `output` and `keep_outputs`.
    """
    scores = position_in(output) if output else 0
    if scores is None:
        raise UnsupportedModel(
            f"`output` is {output!r}, but torch gives its outputs no names; remove the setting, or write OUTPUT__1 "
            "for the second output that the model returns"
        )
    others = {name: position for name, position in zip(kept, positions_of(kept), strict=True) if position != scores}
    return {torch_name(scores) if scores else TORCH_SCORES: scores, **others}


def selected(module: torch.nn.Module, wanted: Mapping[str, int]) -> torch.nn.Module:
    """Wraps a module so that it returns the scores alone, or a tuple if several outputs are wanted."""
    return Classifier(module) if [*wanted.values()] == [0] else _Selection(module, [*wanted.values()])


class _Selection(torch.nn.Module):
    """Returns the outputs of another module that stand at the given positions."""

    def __init__(self, inner: torch.nn.Module, positions: Sequence[int]) -> None:
        super().__init__()
        self.inner, self._positions = inner, positions
        self.training = False

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        returned = self.inner(images)
        if isinstance(returned, Mapping):
            returned = [*returned.values()]
        outputs = returned if isinstance(returned, tuple | list) else [returned]
        if (last := max(self._positions)) >= len(outputs):
            raise UnsupportedModel(
                f"it has no {torch_name(last)}, since its last output is {torch_name(len(outputs) - 1)}; "
                "correct the outputs in config.pbtxt or in its settings"
            )
        return tuple(outputs[position] for position in self._positions)
