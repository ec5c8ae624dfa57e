"""What the server and its decoders agree on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DecodeLimits:
    """The defaults admit a 200-megapixel phone photo, even as a progressive JPEG with full colour resolution."""

    max_pixels: int = 202_000_000
    memory_bytes: int = 1200 << 20


@dataclass(frozen=True, slots=True)
class NeedsMemory:
    """A decoder's answer when an image is too large to decode without asking."""

    size_bytes: int
