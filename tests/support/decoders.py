"""A real pool of decoders, without a server."""

from contextlib import asynccontextmanager

from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits
from tripod.images.pool import DecoderPool
from tripod.processes.parent import Child

FRAMING = Framing(height=2, width=2)


def before_calls(monkeypatch, hook):
    """Runs `hook(child, method, arguments)` just before each call is sent to a child."""
    send = Child.send
    monkeypatch.setattr(Child, "send", lambda child, call: (hook(child, *call[2:4]), send(child, call)))


@asynccontextmanager
async def running_pool(size):
    pool = DecoderPool(size, DecodeLimits(), 60)
    await pool.start()
    try:
        yield pool
    finally:
        await pool.stop()
