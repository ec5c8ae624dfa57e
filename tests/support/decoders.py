"""A real pool of decoders, without a server."""

from contextlib import asynccontextmanager

from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits
from tripod.images.pool import DecoderPool

FRAMING = Framing(height=2, width=2)


@asynccontextmanager
async def running_pool(size):
    pool = DecoderPool(size, DecodeLimits(), 60)
    await pool.start()
    try:
        yield pool
    finally:
        await pool.stop()
