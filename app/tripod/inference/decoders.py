"""Builds a front's pool of image decoders from the settings."""

from collections.abc import Sequence

from tripod.config import Settings
from tripod.images.limits import DecodeLimits
from tripod.images.pool import DecoderPool
from tripod.processes.counters import SharedCounters
from tripod_backends.toolkit import host

# Past this many, their front and not decoding is the limit.
_MOST_DECODERS = 16


def pool_for(
    settings: Settings,
    front: int = 0,
    fronts: int = 1,
    counters: SharedCounters | None = None,
    files: Sequence[int] = (),
) -> DecoderPool:
    """Return a pool with the given front's share of the server's decoders, which is at least one."""
    total = settings.decoders or min(host.cpu_count(), _MOST_DECODERS * fronts)
    size = max(1, total // fronts + (front < total % fronts))
    limits = DecodeLimits(
        max_pixels=settings.max_pixels, memory_bytes=settings.decode_memory, max_seconds=settings.max_duration
    )
    return DecoderPool(size, limits, settings.batch_timeout, counters, files)
