"""Describes a model to the process that runs it at any size. Kept free of heavy imports, since fronts use it."""

from dataclasses import dataclass
from pathlib import Path

from tripod.models.repository import Stamp


@dataclass(frozen=True, slots=True, kw_only=True)
class VariableModel:
    """A model file whose input has no fixed size.

    For an ONNX model this is the imported graph. For a torch model it is the source, since exporting fixes the size.
    `stamp` is the state of the source when it was imported, and `output` and `keep_outputs` are the model's settings of
    those names.
    """

    format: str
    path: Path
    dtype: str
    fixed_batch: int | None
    stamp: Stamp = ()
    output: str | None = None
    keep_outputs: tuple[str, ...] = ()
