"""The only errors an adapter raises. Each message gives the cause and the next step."""


class BackendError(Exception):
    """Base of the five errors below; never raised itself."""


class Unavailable(BackendError):
    """The device is absent or cannot be used."""


class UnsupportedModel(BackendError):
    """This backend cannot run this model, or not at this precision."""


class OutOfMemory(BackendError):
    """The model or batch does not fit. The device is still usable."""

    short_bytes = 0
    """Private to the built-in adapters: at least this much more is needed."""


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
    return isinstance(error, MemoryError) or any(text in str(error) for text in _MEMORY_TEXTS)


def brief(error: BaseException, limit: int = 400) -> str:
    """A vendor's error as one line. Their messages can hold whole stack traces, with the cause at either end."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
