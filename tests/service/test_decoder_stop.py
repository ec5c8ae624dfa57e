import asyncio

import pytest

from tripod import loop
from tripod.images.limits import DecodeLimits
from tripod.images.pool import DecoderPool
from tripod.processes.parent import Child


@pytest.mark.parametrize("turns", range(3))
def test_a_pool_stops_although_a_decoder_exits_at_that_moment(monkeypatch, turns):
    send, process_exited, children = Child.send, Child.process_exited, []

    async def main():
        pool, exited = DecoderPool(1, DecodeLimits(), 60), asyncio.Event()
        monkeypatch.setattr(Child, "send", lambda child, *a, **k: children.append(child) or send(child, *a, **k))
        monkeypatch.setattr(Child, "process_exited", lambda child: process_exited(child) or exited.set())
        await pool.start()
        children[0].kill("a test")
        await exited.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
        stopped, _ = await asyncio.wait([asyncio.create_task(pool.stop())], timeout=20)
        assert stopped

    loop.run(main())
