"""A backlog reaches a decoder in groups, and each image still has its own fate."""

import asyncio

import psutil
import pytest

from tests.support.decoders import FRAMING, before_calls, running_pool
from tests.support.pictures import encoded, flat, picture
from tripod import loop


def decoded(images, meanwhile=lambda tasks: None):
    """Each image's first byte, or its error's code or type, and the pool."""

    async def run():
        async with running_pool(1) as pool:
            tasks = [asyncio.create_task(pool.decode(data, FRAMING)) for data in images]
            await asyncio.sleep(0)
            meanwhile(tasks)
            results = await asyncio.gather(*tasks, return_exceptions=True)
        return [
            each[0] if isinstance(each, memoryview) else getattr(each, "code", type(each)) for each in results
        ], pool

    return loop.run(run())


@pytest.fixture
def on_group(monkeypatch):
    """Functions to call with the decoder just before it is sent a group."""
    hooks = []

    def watched(child, method, arguments):
        if method == "decode" and len(arguments[0]) > 1 and hooks:
            hooks.pop()(psutil.Process(child.pid))

    before_calls(monkeypatch, watched)
    yield hooks
    assert not hooks, "no group was formed"


def test_bad_large_and_abandoned_images_do_not_disturb_their_group(on_group):
    large = encoded(picture([[7] * 3] * 4, width=2400, height=1800))
    images = [flat(1), flat(2), b"words", flat(3), large, flat(4), flat(5)[:60], *map(flat, range(6, 30))]
    found, pool = decoded(images, lambda tasks: on_group.append(lambda _: tasks[3].cancel()))
    assert found == [1, 2, "not_an_image", asyncio.CancelledError, 7, 4, "damaged_image", *range(6, 30)]
    assert pool.restarts == 0


@pytest.mark.parametrize("fate", ["kill", "suspend"])
def test_a_decoder_lost_on_a_group_costs_no_image(on_group, fate):
    on_group.extend([lambda decoder: getattr(decoder, fate)()] * 2)
    found, pool = decoded([*map(flat, range(20))])
    assert found == [*range(20)]
    assert pool.restarts == 2
