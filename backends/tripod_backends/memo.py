"""What the server keeps for a built-in adapter between loads of one model on one device, since workers come and go."""

from dataclasses import dataclass

from tripod_backends.errors import DeviceLost


@dataclass(frozen=True, slots=True, kw_only=True)
class Memo:
    """A variant is one way of running the model, by the name that the adapter gives it."""

    sizes_batch: bool = False
    """The operator named no batch size, so `max_batch` is only a ceiling."""
    brief: bool = False
    """The model is loaded for a few answers, so its speed does not matter."""
    measured: tuple[int, int] | None = None
    """A batch size, and how much the model took with it beyond its estimate. It has run, so it need not be warmed."""
    batch: int | None = None
    notes: tuple[str, ...] = ()
    uncaptured: tuple[tuple[str, str], ...] = ()
    """The variants whose CUDA graphs failed to capture, each with the reason."""
    barred: tuple[tuple[str, str], ...] = ()
    """The variants that cost a worker its context, each with the reason."""


class LoadAgain(DeviceLost):
    """The load spoilt this process. A new one can load the model, given `memo`."""

    def __init__(self, message: str, memo: Memo) -> None:
        super().__init__(message, memo)
        self.memo = memo

    def __str__(self) -> str:
        return str(self.args[0])
