"""What a device's worker says to the supervisor and to the fronts, and they to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tripod.images.geometry import Framing
from tripod.processes.frames import Bulk, Data
from tripod_backends import Memory, Model, Scores
from tripod_backends.toolkit import Memo, relative_difference

Output = int | Literal["scores", "raw", "embedding"]
"""That many best classes, every score, the model's output without Tripod's activation, or its unit embedding."""

Outcome = tuple[list[int], list[float]] | list[float] | bytes | None
"""One image's best classes and their scores, all its scores, or float32 values. None if not finite."""

Form = Literal["pixels", "tensor", "jpeg"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    """A model to load. `longest_seconds` is what one batch may take."""

    model: Model
    activation: str
    label_offset: int
    longest_seconds: float
    fp32_if_lacking: bool
    device_framing: Framing | None = None
    """Given if the device should decode JPEGs itself."""
    scores: int | None = None
    """How many of its outputs are the scores, if others follow."""
    features: int = 0
    """How many of those that follow were put there to be the embedding. They come last."""
    embedding: tuple[int, int] | None = None
    known: "Loaded | None" = None
    """How it passed every check on this device before it was unloaded."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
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
    decodes_jpegs: bool = False
    size_bytes: int = 0
    scores: int | None = None
    embeds: bool = True
    """False where the model runs in a form whose features are out of reach."""

    def difference(self, found: Scores, rows: Sequence[int] | slice = slice(None)) -> float:
        """From those rows of `sample`. The scores also count by themselves, since what follows may dwarf them."""
        widths = self.scores, min(found.shape[1], self.sample.shape[1])
        return max(relative_difference(found[:, :width], self.sample[rows, :width]) for width in widths)


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    """What the adapter reports of itself."""

    memory: Memory
    sensors: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class Proven:
    """A batch or a probe has succeeded in this worker."""


@dataclass(frozen=True, slots=True)
class BatchLimit:
    """A model's batches were made smaller for want of memory, or are their full size again."""

    key: str
    max_batch: int


@dataclass(frozen=True, slots=True)
class Broken:
    """The worker runs nothing more, and must be replaced."""

    reason: str


Notice = Proven | BatchLimit | Broken


class Line(NamedTuple):
    """Images of one request that may share a batch. Those that were in a batch that failed have a `largest_batch`."""

    request: int
    key: str
    form: Form
    output: Output
    largest_batch: int | None


Payload = int | Data | Bulk
"""An image: its offset in the front's arena, or its bytes."""

Work = tuple[list[tuple[int, tuple[int, str, Form, Output, int | None], Payload]], list[int]]
"""From a front: images, each with its number and its `Line`, and then the requests that it no longer waits for.

These are plain tuples because there is one for every image, and a class takes several times as long to pickle.
"""


class Started(NamedTuple):
    """These images are in a batch of `size`. If the worker is lost now, they are the suspects."""

    numbers: Sequence[int]
    size: int
    at: float


class Finished(NamedTuple):
    """Only one of a batch's fronts is given its `size`, so that the batch is counted once."""

    numbers: Sequence[int]
    outcomes: Sequence[Outcome]
    seconds: float
    size: int | None


class Returned(NamedTuple):
    """These images have no outcome, and the device still works."""

    numbers: Sequence[int]
    cause: Literal["memory", "error", "unloaded", "undecoded"]
    detail: str


Report = Started | Finished | Returned | Broken
