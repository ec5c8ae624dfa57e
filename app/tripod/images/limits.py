"""The limits that a server gives its decoders, and the errors for a file that is over one."""

from dataclasses import dataclass

from tripod.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class DecodeLimits:
    """The limits on one file. The defaults admit a 200-megapixel photo, even as a progressive JPEG in full colour."""

    max_pixels: int = 202_000_000
    memory_bytes: int = 1200 << 20
    max_seconds: float = 86_400

    def check_size(self, size: tuple[int, int]) -> None:
        if size[0] * size[1] > self.max_pixels:
            raise RequestError(
                "too_large",
                f"the image is {size[0]} x {size[1]} pixels and the limit is {self.max_pixels}; "
                "send a smaller one, or raise --max-pixels",
            )

    def check_memory(self, needed_bytes: int, what: str) -> None:
        if needed_bytes > self.memory_bytes:
            raise RequestError(
                "too_large",
                f"decoding this {what} would take {needed_bytes >> 20} MiB and the limit is "
                f"{self.memory_bytes >> 20} MiB; send a smaller one or a baseline JPEG, or raise --decode-memory",
            )

    def check_duration(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise RequestError(
                "too_large",
                f"the file plays for {seconds:.0f} s and the limit is {self.max_seconds:g} s; "
                "split it, or raise --max-duration",
            )


@dataclass(frozen=True, slots=True)
class NeedsMemory:
    """A decoder's answer when an image needs more memory than the decoder has been granted."""

    size_bytes: int
