"""Describes a model to the process that runs it at any size. Kept free of heavy imports, since fronts use it."""

from dataclasses import dataclass
from pathlib import Path

from tripod.models.repository import Stamp


@dataclass(frozen=True, slots=True, kw_only=True)
class VariableModel:
    """A model's file whose input has no fixed size.

    That is the imported graph of an ONNX model, but the source of a torch model, since exporting one fixes its size.
    `stamp` is the state of the source when it was imported, and `output` and `keep_outputs` are its settings.
    """

    format: str
    path: Path
    dtype: str
    fixed_batch: int | None
    stamp: Stamp = ()
    output: str | None = None
    keep_outputs: tuple[str, ...] = ()
