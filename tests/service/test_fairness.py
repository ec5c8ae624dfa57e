"""Who goes next: requests in a model's queue, and requests at admission."""

import asyncio
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tripod.errors import RequestError
from tripod.serving.admission import Admission, Ticket
from tripod.serving.jobs import Job, JobQueue, Turns

PINS = [None, frozenset({"a"}), frozenset({"b"})]


class Queueing(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop, self.queue = asyncio.new_event_loop(), JobQueue()
        self.waiting, self.running = [], []

    def teardown(self):
        self.loop.close()

    def new_request(self, images, pin):
        turns = Turns()
        jobs = [
            Job(data=b"", ready=False, top_k=1, pin=pin, future=self.loop.create_future(), turns=turns)
            for _ in range(images)
        ]
        for job in jobs:
            self.queue.put(job)
        self.waiting += jobs
        return jobs

    def taken(self, accepts, most):
        acceptable = [job for job in self.waiting if accepts(job.pin)]
        assert self.queue.has(accepts) == bool(acceptable)
        batch = self.queue.take(accepts, most)
        assert len(set(batch)) == len(batch) == min(most, len(acceptable)) and set(batch) <= set(acceptable)
        self.waiting = [job for job in self.waiting if job not in batch]
        self.running += batch
        return batch

    @rule(images=st.integers(1, 40), pin=st.sampled_from(PINS))
    def arrive(self, images, pin):
        self.new_request(images, pin)

    @rule(device=st.sampled_from("ab"), most=st.integers(1, 8))
    def take(self, device, most):
        self.taken(lambda pin: pin is None or device in pin, most)

    @precondition(lambda self: self.running)
    @rule()
    def retry(self):
        self.queue.put_back(self.running)
        self.waiting, self.running = self.waiting + self.running, []

    @precondition(lambda self: self.waiting)
    @rule(data=st.data())
    def give_up(self, data):
        self.waiting.pop(data.draw(st.integers(0, len(self.waiting) - 1))).future.cancel()

    @invariant()
    def nothing_is_lost(self):
        assert len(self.queue) == len(self.waiting)


TestQueueing = Queueing.TestCase
TestQueueing.settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def test_requests_take_turns_and_none_starves():
    machine = Queueing()
    first, second = machine.new_request(128, None), machine.new_request(128, None)
    assert Counter(job.turns for job in machine.taken(lambda _: True, 8)) == {first[0].turns: 4, second[0].turns: 4}
    for _ in range(20):
        (single,) = machine.new_request(1, None)
        batch = machine.taken(lambda _: True, 3)
        assert single in batch and {job.turns for job in batch} >= {first[0].turns, second[0].turns}
    machine.teardown()


def holding(admission, size_bytes):
    ticket = Ticket(admission)
    ticket.hold(size_bytes)
    return ticket


def test_one_outsize_request_and_the_small_ones_do_not_keep_each_other_out():
    admission = Admission(10, 1000)
    stalled, large = holding(admission, 1), holding(admission, 400)
    large.admit(1600)
    small = [holding(admission, 300) for _ in range(3)]
    for size_bytes in (300, 2000):
        with pytest.raises(RequestError, match="--max-queue-bytes"):
            holding(admission, size_bytes)
    large.release()
    with pytest.raises(RequestError, match="--max-queue-bytes"):
        holding(admission, 300)
    for ticket in (holding(admission, 2000), stalled, *small):
        ticket.release()
    assert (admission.size_bytes, admission.requests) == (0, 0)
