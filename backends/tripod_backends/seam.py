"""The adapter interface."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np

from tripod_backends.jpegs import JpegDecoder
from tripod_backends.memo import Memo
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.variants import Candidate, Variant

API_VERSION = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Device:
    """A device that a backend can see. `problem` says why it cannot be used, and what would fix that."""

    id: str
    backend: str
    name: str
    kind: Literal["gpu", "cpu", "accelerator"]
    total_bytes: int
    host_memory: bool = False
    uuid: str | None = None
    pci_address: str | None = None
    problem: str | None = None
    default_batch: int | None = None
    """The `max_batch` of a model for which the operator names none. Without it, 8 on a CPU and 16 elsewhere."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Without `memory_bytes`, the adapter takes `share` of the memory that is free when it opens."""

    memory_bytes: int | None = None
    share: float = 0.8

    def resolve(self, free_bytes: int) -> int:
        return int(free_bytes * self.share) if self.memory_bytes is None else self.memory_bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Memory:
    """`enforced` is false where use is estimated. `covers` says in words what is counted."""

    limit_bytes: int
    used_bytes: int
    enforced: bool
    covers: str = ""


class Session(ABC):
    """A loaded, warmed model. Tripod loads, runs and closes it on one thread of its own."""

    max_batch: int
    engine: str
    precision: str = "fp32"
    in_flight: int = 1
    """How many batches may be started before the first has been collected."""
    notes: Sequence[str] = ()
    """What the operator should know, such as a fast path that could not be taken."""
    memo: Memo | None = None
    """Private to the built-in adapters."""
    jpeg_decoder: JpegDecoder | None = None
    """Private to the built-in adapters."""
    variant: Variant | None = None
    """Private to the built-in adapters: the way in which this session runs the model."""
    candidates: Sequence[Candidate] = ()
    """Private to the built-in adapters: the other ways, which autotuning tries in this order."""

    @abstractmethod
    def run(self, batch: Batch) -> Scores:
        """Scores for 1 to `max_batch` images, in an array that the caller may keep."""

    def start(self, batch: Batch) -> Callable[[], Scores]:
        """Begin a batch, and return what collects it, in order, on another thread. Override with `in_flight`."""
        scores = self.run(batch)
        return lambda: scores

    def input_buffer(self, shape: tuple[int, ...], dtype: type[np.uint8 | np.float32]) -> Batch:
        """Private to the built-in adapters: an array that the worker fills with the next batch and passes to `start`.

        A session that uploads from memory of its own returns that memory, which saves a copy.
        """
        return np.empty(shape, dtype)

    @abstractmethod
    def close(self) -> None:
        """Give the model's memory back."""


class Adapter(ABC):
    """One backend on one device with one memory budget.

    Register a subclass in the entry-point group `tripod.backends`; the entry point's name is the backend's.
    """

    api_version: ClassVar[int]
    gives_features: ClassVar[bool] = False
    """Private to the built-in adapters: they give the features of a graph, and `TorchSource.features`."""
    device: Device

    @classmethod
    @abstractmethod
    def devices(cls) -> Sequence[Device]:
        """What could be opened, best first. Raises `Unavailable` with the reason when there is nothing."""

    @classmethod
    @abstractmethod
    def open(cls, selector: str, limits: Limits) -> Self:
        """Open the device that a selector such as `opencl:1` names, and prove that it computes."""

    @abstractmethod
    def load(self, model: Model) -> Session:
        """A warmed session whose `max_batch` is at most the model's. Other sessions may be running meanwhile."""

    @abstractmethod
    def memory(self) -> Memory:
        """The budget and its use now. May be called from any thread."""

    def precisions(self) -> Sequence[str]:
        """Those of fp32, fp16 and bf16 that the device has in hardware, fastest first. `fast` takes the first."""
        return ("fp32",)

    def sensors(self) -> Mapping[str, float]:
        """Any of `utilisation_percent`, `temperature_celsius` and `ecc_errors`. May be called from any thread."""
        return {}

    def has_variants(self, model: Model) -> bool:
        """Private to the built-in adapters: whether a session of this model may have `candidates`."""
        return False

    def seconds(self, work: Callable[[], None]) -> float:
        """Private to the built-in adapters: how long `work` takes, by the device's own clock if it has one."""
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    @abstractmethod
    def close(self) -> None:
        """Release the device, after its sessions are closed."""
