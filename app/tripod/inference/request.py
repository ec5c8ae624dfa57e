"""The request that every protocol passes to a front, and the results that it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tripod.errors import RequestError
from tripod.images.regions import Region
from tripod.supervisor.routes import Pin, ServedModel
from tripod.worker.messages import Outcome, Output


@dataclass(frozen=True, slots=True)
class ImageFile:
    """The bytes of a file that may be an image."""

    data: bytes
    name: str | None = None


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
    """Images to run on one model. `answer_bytes` is the memory that the protocol will need for the response."""

    model: ServedModel
    images: Sequence[Upload | Tensor | Pixels]
    output: Output
    finish: Callable[[Outcome], Outcome] | None = None
    regions: tuple[Region, ...] = ()
    pin: Pin = None
    answer_bytes: int = 0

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


Result = Answer | RequestError
