"""Many large regions take turns at the decoders, so that they hold up no other image and stop with their client."""

import asyncio
import os
import signal

import pytest

from tests.support.decoders import FRAMING, before_calls, running_pool
from tests.support.pictures import encoded, picture
from tripod import loop
from tripod.errors import RequestError
from tripod.images import regions
from tripod.images.regions import Region, first_turn

WIDTH, HEIGHT = 2000, 1500
LARGE = encoded(picture(width=WIDTH, height=HEIGHT))
REGIONS = tuple(Region(0, -number, WIDTH, HEIGHT + number) for number in range(12))


@pytest.mark.parametrize(
    ("side", "region_side", "count"), [(6000, 6000, 5), (6000, 10**9, 5), (10_000, 10_000, 4), (6000, 500, 256)]
)
def test_a_turn_is_bounded_by_the_pixels_of_its_regions(side, region_side, count):
    assert len(first_turn((Region(0, 0, region_side, region_side),) * 256, 12 * side * side)) == count


@pytest.fixture
def large_calls(monkeypatch):
    """Lists how many regions each call for a large image holds, and runs `large_calls.hook(child)` before each."""

    class Calls(list):
        hook = staticmethod(lambda child: None)

    calls = Calls()

    def watched(child, method, arguments):
        if method == "decode" and arguments[-1] > 32 << 20:
            calls.append(len(arguments[0][0][1].regions))
            calls.hook(child)

    before_calls(monkeypatch, watched)
    monkeypatch.setattr(regions, "_TURN_PIXELS", 0)
    return calls


def test_another_large_image_is_decoded_between_turns_and_the_regions_keep_their_order(large_calls):
    asked = (Region(0, 0, 9, 9), *REGIONS, Region(WIDTH, 0, 9, 9), Region(1900, 1400, 9, 9), REGIONS[0])

    async def main():
        async with running_pool(1) as pool, asyncio.timeout(120):
            parts, whole = await asyncio.gather(pool.regions(LARGE, FRAMING, asked), pool.decode(LARGE, FRAMING))
            assert 0 in large_calls[:2] and len(large_calls) > 3 and sum(large_calls) == len(set(asked))
            assert [part == whole for part in parts] == [False, *[True] * 12, False, False, True]
            assert "lies outside" in parts[-3].detail and parts[-2] == await pool.part(LARGE, FRAMING, asked[-2])

    loop.run(main())


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_turn_and_no_retry_follows_once_the_client_has_left(large_calls, caplog, is_killed):
    async def main():
        async with running_pool(1) as pool, asyncio.timeout(120):
            request = asyncio.create_task(pool.regions(LARGE, FRAMING, REGIONS))
            large_calls.hook = lambda child: request.cancel() and is_killed and os.kill(child.pid, signal.SIGKILL)
            await asyncio.wait([request])
            await pool.decode(LARGE, FRAMING)

    loop.run(main())
    assert large_calls[1:] == [0] and "damaged" not in caplog.text and "stopped a decoder" not in caplog.text


def test_a_large_image_that_takes_too_long_is_not_called_damaged(large_calls, monkeypatch):
    async def main():
        async with running_pool(1) as pool:
            with pytest.raises(RequestError, match="raise --batch-timeout") as caught:
                await pool.regions(LARGE, FRAMING, REGIONS)
            assert caught.value.code == "deadline_exceeded"

    monkeypatch.setattr("tripod.images.pool._LARGE_IMAGE_TIME_FACTOR", 0.002)
    large_calls.hook = lambda child: os.kill(child.pid, signal.SIGSTOP)
    loop.run(main())
