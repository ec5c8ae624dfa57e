"""The classes that an adapter implements. Only their abstract methods are required."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np

from tripod_backends.jpegs import JpegDecoder
from tripod_backends.load_state import LoadState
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
    """An adapter's memory budget: `memory_bytes`, or else `share` of the memory that is free when it opens."""

    memory_bytes: int | None = None
    share: float = 0.8

    def resolve(self, free_bytes: int) -> int:
        """Return the budget in bytes, on a device that has `free_bytes` free."""
        return int(free_bytes * self.share) if self.memory_bytes is None else self.memory_bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Memory:
    """An adapter's memory use. `enforced` is false if the use is an estimate, and `covers` says what is counted."""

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
    memo: LoadState | None = None
    """The state for the model's next load on this device. If it is None, Tripod keeps `Model.memo` unchanged."""
    jpeg_decoder: JpegDecoder | None = None
    """The device's own JPEG decoder, if it has one. `run` and `start` must then also take the decoder's batches."""
    variant: Variant | None = None
    """The way in which this session runs the model. A session that has `candidates` must set it."""
    candidates: Sequence[Candidate] = ()
    """The other variants, which autotuning tries in this order. See `Adapter.has_variants`."""

    @abstractmethod
    def run(self, batch: Batch) -> Scores:
        """Return the model's output for 1 to `max_batch` images, in an array that the caller may keep."""

    def start(self, batch: Batch) -> Callable[[], Scores]:
        """Begin a batch, and return a function that waits for its output.

        Tripod calls those functions in order, on another thread. To overlap batches, override this method and raise
        `in_flight`.
        """
        scores = self.run(batch)
        return lambda: scores

    def input_buffer(self, shape: tuple[int, ...], dtype: type[np.uint8 | np.float32]) -> Batch:
        """Return a C-contiguous array, which Tripod fills with the next batch and then passes to `start`.

        A session that uploads from pinned memory can return that memory, which saves a copy. The array must not be
        one that a batch in flight still needs.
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
    """The version of this interface for which the adapter was written."""
    extracts_features: ClassVar[bool] = False
    """Whether the adapter appends the embedding that `TorchSource.features` names when it runs a torch module.

    An adapter that runs ONNX graphs gives embeddings without this, since the graph's output includes them. If this is
    false, a model that has an embedding is offered without its torch module first. If it is true, the adapter is
    never offered a graph from which the embedding was removed.
    """
    device: Device

    @classmethod
    @abstractmethod
    def devices(cls) -> Sequence[Device]:
        """List the backend's devices, best first. Raises `Unavailable` with the reason if there are none."""

    @classmethod
    @abstractmethod
    def open(cls, selector: str, limits: Limits) -> Self:
        """Open the device that a selector such as `opencl:1` names, and prove that it computes."""

    @abstractmethod
    def load(self, model: Model) -> Session:
        """Return a warmed session whose `max_batch` is at most the model's. Other sessions may run meanwhile."""

    @abstractmethod
    def memory(self) -> Memory:
        """Return the memory budget and its present use. Tripod may call this from any thread."""

    def precisions(self) -> Sequence[str]:
        """List which of fp32, fp16 and bf16 the hardware has, fastest first. `--precision fast` takes the first."""
        return ("fp32",)

    def sensors(self) -> Mapping[str, float]:
        """Return any of `utilisation_percent`, `temperature_celsius` and `ecc_errors`. Any thread may call this."""
        return {}

    def has_variants(self, model: Model) -> bool:
        """Return whether a session of this model may have `candidates`. Tripod autotunes only such models."""
        return False

    def elapsed_seconds(self, work: Callable[[], None]) -> float:
        """Call `work` and return how long it took, for autotuning. Override this to use the device's own clock."""
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    @abstractmethod
    def close(self) -> None:
        """Release the device, after its sessions are closed."""
