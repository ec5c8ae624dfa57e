"""What Tripod keeps for an adapter between loads of one model on one device, since worker processes come and go."""

from dataclasses import dataclass

from tripod_backends.errors import DeviceLost


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadState:
    """What one load of a model passes on to the next load of that model on the same device.

    An adapter reads the state from `Model.memo`, and returns a changed copy (`dataclasses.replace`) in `Session.memo`.
    The state outlives the worker process, but is not saved when the server stops. An adapter may ignore any field.
    """

    auto_batch: bool = False
    """Tripod sets this if the operator named no batch size. The adapter may then choose one up to `Model.max_batch`."""
    short_lived: bool = False
    """Tripod sets this if the session will give only a few answers, so that work on its speed would be wasted."""
    measured_memory: tuple[int, int] | None = None
    """A batch size that has run, and the bytes that the model then took beyond its estimate.

    Tripod clears the measurement when it wants the model warmed and measured again.
    """
    tuned_batch: int | None = None
    """The batch size that the adapter chose. Tripod clears it and reloads the model if much more memory is freed."""
    notes: tuple[str, ...] = ()
    """The notes of an earlier load that the adapter wants to repeat in `Session.notes`."""
    failed_captures: tuple[tuple[str, str], ...] = ()
    """The name of each variant that could not be captured as a device graph (such as a CUDA graph), with the reason."""
    failed_variants: tuple[tuple[str, str], ...] = ()
    """The name of each variant whose load left the device's context unusable, with the reason."""
    adapter_data: bytes = b""
    """Anything else that the adapter wants to keep, in a format of its own. Tripod does not read it."""


class RestartRequired(DeviceLost):
    """A load has left this process unable to use the device, but the model can be loaded in another way.

    Tripod starts a new worker and loads the model again with `memo`, which must tell the adapter what to avoid.
    """

    def __init__(self, message: str, memo: LoadState) -> None:
        super().__init__(message, memo)
        self.memo = memo

    def __str__(self) -> str:
        return str(self.args[0])
