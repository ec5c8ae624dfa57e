"""An image is called damaged only if it also stops the decoder that was started for it."""

import asyncio
import os
import signal

import pytest

from tests.support.decoders import FRAMING, before_calls, running_pool
from tests.support.pictures import encoded, flat, picture
from tripod import loop
from tripod.errors import RequestError


@pytest.fixture
def with_pool(monkeypatch):
    """Runs `body(pool, original pids)`. A decoder is killed as it is sent an image if `doomed(pid, original pids)`."""

    def run(size, doomed, body):
        originals = set()

        def watched(child, method, arguments):
            if len(originals) < size:
                originals.add(child.pid)
            elif method == "decode" and doomed(child.pid, originals):
                os.kill(child.pid, signal.SIGKILL)

        async def main():
            async with running_pool(size) as pool, asyncio.timeout(60):
                await body(pool, originals)

        before_calls(monkeypatch, watched)
        loop.run(main())

    return run


@pytest.mark.parametrize("images", [1, 3, 12])
def test_decoders_killed_one_after_another_cost_no_image(with_pool, images):
    async def body(pool, originals):
        results = await asyncio.gather(*(pool.decode(flat(grey), FRAMING) for grey in range(images)))
        assert [each[0] for each in results] == [*range(images)]

    with_pool(3, lambda pid, originals: pid in originals, body)


def test_an_image_that_stops_every_decoder_costs_the_pool_only_one(with_pool):
    killed = []

    async def body(pool, originals):
        with pytest.raises(RequestError, match="stopped a decoder twice"):
            await pool.decode(flat(1), FRAMING)
        assert [pid in originals for pid in killed] == [True, False]

    with_pool(2, lambda pid, _: killed.append(pid) or True, body)


def test_the_decoder_started_for_an_abandoned_image_serves_the_next(with_pool):
    async def body(pool, originals):
        abandoned = asyncio.create_task(pool.decode(flat(1), FRAMING))
        while not pool.restarts:
            await asyncio.sleep(0)
        assert abandoned.cancel()
        assert (await pool.decode(flat(2), FRAMING))[0] == 2

    with_pool(1, lambda pid, originals: pid in originals, body)


def test_a_client_that_leaves_during_a_large_image_costs_no_decoder(monkeypatch):
    large = encoded(picture(width=4000, height=3000))

    async def main():
        async with running_pool(1) as pool, asyncio.timeout(60):
            given_up = asyncio.create_task(pool.decode(large, FRAMING))

            def leaving(child, method, arguments):
                if arguments[-1] > 32 << 20:
                    given_up.cancel()

            before_calls(monkeypatch, leaving)
            await asyncio.wait([given_up])
            assert given_up.cancelled()
            assert len(await pool.decode(large, FRAMING)) == 12
            assert pool.restarts == 0

    loop.run(main())
