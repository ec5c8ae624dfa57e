import asyncio

import pytest

from tests.support.decoders import before_calls
from tripod import loop
from tripod.images.limits import DecodeLimits
from tripod.images.pool import DecoderPool


@pytest.mark.parametrize("turns", range(5))
def test_a_pool_stops_although_a_decoder_exits_at_that_moment(monkeypatch, turns):
    children = []

    async def main():
        pool = DecoderPool(1, DecodeLimits(), 60)
        before_calls(monkeypatch, lambda child, *_: children.append(child))
        await pool.start()
        children[0].kill("a test")
        await children[0]._process.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
        stopped, _ = await asyncio.wait([asyncio.create_task(pool.stop())], timeout=20)
        assert stopped

    loop.run(main())
