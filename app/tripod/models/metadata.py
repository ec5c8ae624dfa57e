"""What an importer is asked for, and what it finds. Both cross between processes, so no runtime is imported here."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from tripod_backends.toolkit import Layout

MODEL_FILE, TFLITE_FILE = "model.onnx", "model.tflite"

OtherOutput = tuple[str, list[int], str]
"""A name, the shape for one image, and a numpy type."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ImportOptions:
    """The settings that change the imported graph, and so belong in the cache's key."""

    input: str | None = None
    output: str | None = None
    layout: Layout | None = None
    size: tuple[int, int] | None = None
    architecture: str | None = None
    keep_outputs: tuple[str, ...] | None = None
    input_dtype: str | None = None
    label_count: int | None = None
    embedding: str | Literal[False] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelMetadata:
    """What importing found out about a model.

    `hints` are the settings that the model's own files give, as (origin, values), weakest first. `no_onnx` says why a
    torch model could not be exported; when it is None, the cache holds the ONNX file.
    """

    input_name: str
    output_name: str
    layout: Layout
    dtype: str
    channels: int
    height: int
    width: int
    outputs: int
    weight_bytes: int
    activation_bytes_per_image: int
    origins: dict[str, str]
    final_activation: str | None = None
    quantised: bool = False
    fixed_batch: int | None = None
    torch_fixed_batch: int | None = None
    no_onnx: str | None = None
    repairs: list[str] = field(default_factory=list)
    hints: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the source says that could change the answer and was not used, and what the importer had to assume."""
    other_outputs: list[OtherOutput] = field(default_factory=list)
    """Their values follow the scores in the ONNX file's one output."""
    own_shape: list[int] | None = None
    """Of one image, where the source's input is flat or has no axis for channels."""
    unmatched: str | None = None
    """Why no recipe does what the model's own library does to an image."""
    tflite: bool = False
    """With `no_onnx`: the cache holds a copy of the TensorFlow Lite file."""
    features: str | None = None
    """The tensor before the head. Its `feature_count` values come last in the ONNX file's one output."""
    feature_count: int = 0
    feature_layer: str | None = None
    """The layer of the torch module that reads the same values."""
    pools_tokens: bool = False
    """The output is a class token, and the features are the mean of all tokens."""
    headless: bool = False
    """The graph does not end in a classifier's head."""
    word_logits: list[float] | None = None
    """Of CLIP or SigLIP: the scale and the bias that turn a cosine into a logit."""

    @property
    def all_outputs(self) -> int:
        return self.outputs + sum(math.prod(shape) for _, shape, _ in self.other_outputs) + self.feature_count
