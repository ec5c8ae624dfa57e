"""What the server and a device's worker say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass

from tripod_backends import Memory, Model, Scores
from tripod_backends.memo import Memo

RAW = -1
"""As `top_k`: the model's output without Tripod's activation, as float32 bytes. 0 asks for all scores."""

Outcome = tuple[list[int], list[float]] | list[float] | bytes | None
"""One image's best classes and their scores, all its scores, or its raw output. None if they were not finite."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    """A model to load. `longest_seconds` is what one batch may take."""

    model: Model
    activation: str
    label_offset: int
    longest_seconds: float
    fp32_if_lacking: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Loaded:
    """`sample` is the output for seeded images, `tolerance` how far another device's may lie from it."""

    engine: str
    precision: str
    max_batch: int
    in_flight: int
    notes: tuple[str, ...]
    seconds_per_image: float
    sample: Scores
    tolerance: float
    memo: Memo


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    memory: Memory
    sensors: Mapping[str, float]
