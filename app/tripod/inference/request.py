"""The request that every protocol passes to a front, and the results that it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tripod.errors import RequestError
from tripod.images.regions import Region
from tripod.images.sampling import SEVERAL_FRAMES, WHOLE, Sampling
from tripod.supervisor.routes import Pin, ServedModel
from tripod.worker.messages import Outcome, Output


@dataclass(frozen=True, slots=True)
class ImageFile:
    """The bytes of a file that may be an image."""

    data: bytes
    name: str | None = None


@dataclass(frozen=True, slots=True)
class VideoFile:
    """A video that the decoders read from disk, so that its size does not matter. No protocol can make one."""

    path: Path


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A file that could not be read, and so fails by itself in its place among the others."""

    error: RequestError
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Tensor:
    """One image as the model's own input, in float32. It has a `shape` only if that is not the model's usual one."""

    data: bytes | memoryview
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Pixels:
    """One image that is decoded and resized already, as uint8 pixels."""

    data: bytes | memoryview


Upload = ImageFile | Unreadable


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """Images to run on one model. `answer_bytes` is the memory that the protocol will need for the response.

    `finish` is applied to each outcome of a device, and `rank` to the outcome that `sampling` combines from those.
    `Front.classify` takes a request without `sampling`, and a `Sampler` takes any.
    """

    model: ServedModel
    images: Sequence[Upload | Tensor | Pixels]
    output: Output
    finish: Callable[[Outcome], Outcome] | None = None
    rank: Callable[[Outcome], Outcome] | None = None
    regions: tuple[Region, ...] = ()
    sampling: Sampling = WHOLE
    pin: Pin = None
    answer_bytes: int = 0

    @property
    def batch_size(self) -> int:
        """The number of images that the request's devices take at once, in all."""
        pin, model = self.pin, self.model
        placements = [each for each in model.placements if each.device.id in pin] if pin else model.answering
        return sum(each.max_batch for each in placements)

    @property
    def held_bytes(self) -> int:
        """The memory that the request needs for its pixels and its response, not counting its body."""
        tensors = sum(isinstance(image, Tensor) for image in self.images)
        return (
            len(self.images) * (len(self.regions) or 1) + 3 * tensors
        ) * self.model.prepared.framing.size_bytes + self.answer_bytes


@dataclass(frozen=True, slots=True)
class Answer:
    """One image's outcome, the device that computed it, and how long it waited there and ran."""

    device: str
    fallback: bool
    outcome: Outcome
    waited_seconds: float = 0
    batch_seconds: float = 0
    is_first_frame: bool = False
    """Whether the image is only the first of its file's frames."""


Result = Answer | RequestError


class Part(NamedTuple):
    """The place in a file that a result is for. All fields are None for a whole image."""

    region: Region | None = None
    frame: int | None = None
    seconds: float | None = None


_WHOLE_IMAGE = (Part(),)


class PartResult(NamedTuple):
    """The result for one part of a file. After `combine=max`, `best_at` has the part where each prediction peaked."""

    part: Part
    result: Result
    best_at: tuple[Part, ...] = ()


class Chunk(NamedTuple):
    """Some consecutive results of one file, and warnings that are to follow its name. A long video has many chunks."""

    results: Sequence[PartResult]
    warnings: Sequence[str] = ()
    is_last: bool = True

    @classmethod
    def of(cls, results: Sequence[Result], regions: Sequence[Region]) -> "Chunk":
        """Return the one chunk of a file that `Front.classify` gave these results for."""
        parts, warnings = [], []
        for place, result in zip(map(Part, regions) if regions else _WHOLE_IMAGE, results, strict=True):
            parts.append(PartResult(place, result))
            if isinstance(result, Answer) and result.is_first_frame:
                warnings = [SEVERAL_FRAMES]
        return cls(parts, warnings)
