"""The file through which pixels pass: no slot has two users, and a burst's memory comes back."""

import asyncio
import os
import socket

import psutil
import pytest

from tests.support.decoders import FRAMING
from tests.support.pictures import flat
from tripod import loop
from tripod.images.limits import DecodeLimits
from tripod.images.pool import DecoderPool
from tripod.processes import arena
from tripod.worker.link import FrontLink


@pytest.fixture
def descriptor():
    yield (opened := arena.create())
    os.close(opened)


def test_it_is_bounded_and_shrinks_only_when_nothing_is_in_use(descriptor):
    room = arena.Arena(descriptor, 30 << 20)
    slots = [room.take(size << 20) for size in (10, 4, 10)]
    assert ([each.offset >> 20 for each in slots], room.take(10 << 20)) == ([0, 10, 14], None)
    os.pwrite(descriptor, b"kept", slots[2].offset)
    del slots[:2]
    room.trim()
    assert (os.pread(descriptor, 4, slots[0].offset), room.take(10 << 20).offset) == (b"kept", 0)
    slots.clear()
    room.trim()
    assert (os.fstat(descriptor).st_blocks, room.take(25 << 20).offset) == (0, 0)


def test_a_worker_follows_the_arena_as_it_grows_and_outlives_its_emptying(descriptor):
    room, (near, far) = arena.Arena(descriptor, 30 << 20), socket.socketpair()
    link, found, slots = FrontLink(far, os.dup(descriptor)), memoryview(bytearray(4)), []
    for content in (b"near", b"far!"):
        slots.append(room.take(10 << 20))
        os.pwrite(descriptor, content, offset := slots[-1].offset)
        link.copy(offset, found)
        assert found == content
    slots.clear()
    room.trim()
    link.copy(offset, found)  # As for a request that was abandoned just as its batch began.
    assert found == bytes(4)
    near.close()


def test_a_slot_is_not_given_to_another_image_while_an_abandoned_one_may_still_be_written_there(descriptor):
    async def main():
        room, pool = arena.Arena(descriptor, 1 << 20), DecoderPool(1, DecodeLimits(), 60, files=[descriptor])
        await pool.start()
        (decoder,) = (each for each in psutil.Process().children() if "Decoder" in "".join(each.cmdline()))
        decoder.suspend()
        abandoned = asyncio.create_task(pool.decode(flat(1), FRAMING, room.take(12)))
        await asyncio.sleep(0.05)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        del abandoned
        assert (slot := room.take(12)).offset == 12
        decoder.resume()
        assert not await pool.decode(flat(2), FRAMING, slot)
        assert (os.pread(descriptor, 24, 0), room.take(12).offset) == (bytes([1] * 12 + [2] * 12), 0)
        await pool.stop()

    loop.run(main())
