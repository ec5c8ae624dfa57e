"""The messages that a device's worker exchanges with the supervisor and the fronts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from tripod.images.geometry import Framing
from tripod.processes.frames import Bulk, Data
from tripod_backends import LoadState, Memory, Model, Scores
from tripod_backends.toolkit import relative_difference

Output = int | Literal["scores", "raw", "embedding"]
"""That many best classes, every score, the model's output without Tripod's activation, or its unit embedding."""

Outcome = tuple[list[int], list[float]] | list[float] | bytes | None
"""One image's best classes and their scores, all its scores, or float32 values. None if not finite."""

Form = Literal["pixels", "tensor", "jpeg"]


Autotune = Literal["off", "manual", "when_busy", "at_once"]
"""When a model's other engines are tried: never, when a command asks, once it has had much work, or right away."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Results:
    """The results of autotuning that are kept in the cache. Variants go by name, each with a note for the operator."""

    winner: str | None = None
    winner_builds_slowly: bool = False
    losers: Mapping[str, str] = field(default_factory=dict)
    """The variants that were slower, gave other scores, or cannot run the model."""
    barred: Mapping[str, str] = field(default_factory=dict)
    """The variants that crashed or hung."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    """How far autotuning has got with one model. The supervisor hands this to the worker's replacement."""

    results: Results = field(default_factory=Results)
    trying: str | None = None
    """The variant that is being tried inside the worker, and so is to blame if the worker is lost now."""
    moved_to: str | None = None
    """The variant that runs the model, if it is one that a replacement worker would not start on."""
    losses: int = 0
    """How many workers have been lost while they ran that variant."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The variants that cannot be tried before the next start, for want of memory or of a driver."""
    postponed: Mapping[str, str] = field(default_factory=dict)
    """The variants that lost on a busy host, and will be timed again."""
    remarks: Mapping[str, str] = field(default_factory=dict)
    """Other notes, by topic."""

    @property
    def notes(self) -> list[str]:
        groups = self.results.losers, self.results.barred, self.left_out, self.postponed, self.remarks
        return [note for group in groups for note in group.values()]


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadRequest:
    """Asks a worker to load a model. `longest_seconds` is the most that one batch may take."""

    model: Model
    activation: str
    label_offset: int
    longest_seconds: float
    fp32_if_lacking: bool
    device_framing: Framing | None = None
    """Given if the device may decode JPEGs itself."""
    decode: str = "device"
    """With `auto`, the device decodes only once that has been timed and found faster."""
    autotune: Autotune = "off"
    after_loss: bool = False
    """The worker replaces one that was lost."""
    tuning: Tuning | None = None
    """What the last worker that held the model had found out."""
    scores: int | None = None
    """How many of its outputs are the scores, if others follow."""
    features: int = 0
    """How many of those that follow were put there to be the embedding. They come last."""
    embedding: tuple[int, int] | None = None
    known: "Loaded | None" = None
    """How it passed every check on this device before it was unloaded."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Loaded:
    """Describes a model that a worker has loaded and checked.

    `sample` is its output for seeded images, and `tolerance` is how far another device's output may lie from that.
    """

    engine: str
    precision: str
    max_batch: int
    in_flight: int
    notes: tuple[str, ...]
    seconds_per_image: float
    sample: Scores
    tolerance: float
    memo: LoadState
    decodes_jpegs: bool = False
    size_bytes: int = 0
    scores: int | None = None
    embeds: bool = True
    """False where the model runs in a form whose features are out of reach, or at a precision that spoils them."""
    tuning: Tuning = field(default_factory=Tuning)

    def tuned(self, tuning: Tuning) -> Self:
        """Returns a copy with a new state of autotuning, whose notes replace those of the old state."""
        own = [note for note in self.notes if note not in self.tuning.notes]
        return replace(self, tuning=tuning, notes=(*own, *tuning.notes))

    def difference(self, found: Scores, rows: Sequence[int] | slice = slice(None)) -> float:
        """Returns the relative difference between `found` and the given rows of `sample`.

        The scores are also compared alone, since the outputs after them may be far larger.
        """
        widths = self.scores, min(found.shape[1], self.sample.shape[1])
        return max(relative_difference(found[:, :width], self.sample[rows, :width]) for width in widths)


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    """The memory use and the sensor readings that the adapter reports."""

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


@dataclass(frozen=True, slots=True)
class Retuned:
    """Autotuning has news of a loaded model, such as that it runs on another engine now."""

    key: str
    loaded: Loaded


Notice = Proven | BatchLimit | Retuned | Broken


class BatchKey(NamedTuple):
    """Groups the images of one request that may share a batch.

    Images from a batch that failed have a `largest_batch`.
    """

    request: int
    key: str
    form: Form
    output: Output
    largest_batch: int | None


Payload = int | Data | Bulk
"""An image: its offset in the front's arena, or its bytes."""

Work = tuple[list[tuple[int, tuple[int, str, Form, Output, int | None], Payload]], list[int]]
"""From a front: images, each with its number and its `BatchKey`, and then the requests that it no longer waits for.

These are plain tuples because there is one for every image, and a class takes several times as long to pickle.
"""


class Started(NamedTuple):
    """Tells a front that its images are in a batch of `size`. If the worker is lost now, they are the suspects."""

    numbers: Sequence[int]
    size: int
    at: float


class Finished(NamedTuple):
    """Gives a front the outcomes of its images. Only one of a batch's fronts gets `size`, so it is counted once."""

    numbers: Sequence[int]
    outcomes: Sequence[Outcome]
    seconds: float
    size: int | None


class Returned(NamedTuple):
    """Hands images back to their front with no outcome. The device still works."""

    numbers: Sequence[int]
    cause: Literal["memory", "error", "unloaded", "undecoded"]
    detail: str


Report = Started | Finished | Returned | Broken
