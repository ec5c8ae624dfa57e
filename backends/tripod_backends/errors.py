"""The only errors an adapter raises. Each message gives the cause and the next step."""


class BackendError(Exception):
    """The base class of an adapter's errors. Raise one of its subclasses."""


class Unavailable(BackendError):
    """The device is absent or cannot be used."""


class UnsupportedModel(BackendError):
    """This backend cannot run this model, or not at this precision."""


class OutOfMemory(BackendError):
    """The model or batch does not fit. The device is still usable."""

    def __init__(self, *args: object, shortfall_bytes: int = 0) -> None:
        super().__init__(*args)
        self.shortfall_bytes = shortfall_bytes
        """How much more memory a load needs at least, or 0 if that is unknown. Tripod frees that much to try again."""


class InferenceFailed(BackendError):
    """This batch failed. The device is still usable."""


class DeviceLost(BackendError):
    """The device's context is dead. Only a new process can use it again."""


# Many libraries have no class for it, and TorchScript rethrows whatever it meets as a RuntimeError.
_MEMORY_TEXTS = (
    "out of memory",
    "ALLOC_FAILED",  # cuBLAS, and cuDNN 8
    "ALLOCATION_FAILED",  # cuDNN 9
    "Available memory of",  # ONNX Runtime's arena
    "Failed to allocate",
    "can't allocate memory",  # torch on the CPU
    "bad_alloc",
    "bad allocation",
)


def means_out_of_memory(error: Exception) -> bool:
    """Return whether a vendor library's error says that memory ran out."""
    return isinstance(error, MemoryError) or any(text in str(error) for text in _MEMORY_TEXTS)


def brief(error: BaseException, limit: int = 400) -> str:
    """Shorten a vendor's error to one line. It can hold a whole stack trace, with the cause at either end."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
