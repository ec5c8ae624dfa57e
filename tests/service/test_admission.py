"""Who is let in, by one front or by several that share their counters."""

import asyncio
import os

import pytest

from tripod.errors import RequestError
from tripod.images.allowance import Allowance
from tripod.inference.admission import Admission, Ticket
from tripod.processes import counters


@pytest.fixture
def boards():
    descriptor = counters.create(2)
    yield [counters.SharedCounters(descriptor, row) for row in range(2)]
    os.close(descriptor)


def holding(admission, size_bytes):
    ticket = Ticket(admission)
    ticket.hold(size_bytes)
    return ticket


@pytest.mark.parametrize("fronts", [1, 2])
def test_one_outsize_request_and_the_small_ones_do_not_keep_each_other_out(boards, fronts):
    admissions = [Admission(10, 1000, each) for each in boards[:fronts]]
    one, other = admissions[0], admissions[-1]
    stalled, large = holding(other, 1), holding(one, 400)
    large.admit(1600)
    small = [holding(other, 300) for _ in range(3)]
    for admission in admissions:
        for size_bytes in (300, 2000):
            with pytest.raises(RequestError, match="--max-queue-bytes"):
                holding(admission, size_bytes)
    large.release()
    with pytest.raises(RequestError, match="--max-queue-bytes"):
        holding(one, 300)
    for ticket in (holding(other, 2000), stalled, *small):
        ticket.release()
    assert (one.size_bytes, one.requests) == (0, 0)


def test_requests_are_counted_over_all_fronts_and_a_dead_one_holds_none(boards):
    one, other = (Admission(2, 1000, each) for each in boards)
    late = Ticket(other)
    for _ in range(2):
        Ticket(one).admit(100)
    with pytest.raises(RequestError, match="2 requests"):
        late.admit(1)
    late.release()
    assert (other.requests, other.size_bytes) == (2, 200)
    boards[0].clear()
    assert (other.requests, other.size_bytes) == (0, 0)


def test_memory_for_large_images_goes_to_the_front_that_asked_first(boards):
    async def main():
        one, other = (Allowance(100, each) for each in boards)
        await one.take(60)
        large = asyncio.create_task(other.take(90))
        await asyncio.sleep(0.02)
        small = asyncio.create_task(one.take(20))
        assert not (await asyncio.wait([large, small], timeout=0.05))[0]
        one.give_back(60)
        await large
        assert not small.done()
        other.give_back(90)
        await small

    asyncio.run(main())
