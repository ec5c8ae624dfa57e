"""A worker's queue, with no threads: who goes next, and with whom."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tripod.worker.messages import BatchKey
from tripod.worker.queue import BatchSize, Job, Queue

MODELS = {"single": (4, 1), "overlapping": (8, 2)}
"""Each one's batch size, and its batches in flight."""
NUMBERS = itertools.count()


def new_queue():
    queue = Queue()
    for key, (size, in_flight) in MODELS.items():
        queue.add_model(key, BatchSize(size), in_flight)
    return queue


def send(queue, images, key="overlapping", front="a", form="pixels", largest_batch=None):
    batch_key = BatchKey(next(NUMBERS), key, form, 5, largest_batch)
    jobs = [Job(front, next(NUMBERS), batch_key, b"") for _ in range(images)]
    assert all(map(queue.put, jobs))
    return jobs


def run_one(queue):
    queue.done(batch := queue.take())
    return batch


class Queueing(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.queue, self.waiting, self.running = new_queue(), [], []
        self.passed_over = Counter()

    @rule(
        images=st.integers(1, 20),
        key=st.sampled_from([*MODELS]),
        front=st.sampled_from("ab"),
        form=st.sampled_from(["pixels", "pixels", "tensor"]),
        largest_batch=st.sampled_from([None, None, None, 1, 2]),
    )
    def arrive(self, **request):
        self.waiting += send(self.queue, **request)

    @rule()
    def take(self):
        if (batch := self.queue.take()) is None:
            assert self.running or not self.waiting, "the device idles while images wait"
            return
        size, in_flight = MODELS[batch.key]
        (kind,) = {(job.batch_key.key, job.batch_key.form, job.batch_key.largest_batch) for job in batch.jobs}
        alike = [
            job for job in self.waiting if (job.batch_key.key, job.batch_key.form, job.batch_key.largest_batch) == kind
        ]
        assert kind[:2] == (batch.key, batch.form) and len(self.running) < in_flight
        assert len(set(batch.jobs) & set(alike)) == len(batch.jobs) == min(len(alike), kind[2] or size)
        assert not (self.running and any(each.jobs[0].batch_key.largest_batch for each in (batch, *self.running)))
        for key in MODELS:
            waits = key != batch.key and any(job.batch_key.key == key for job in self.waiting)
            self.passed_over[key] = self.passed_over[key] + 1 if waits else 0
        self.waiting = [job for job in self.waiting if job not in batch.jobs]
        shares = Counter(job.batch_key for job in batch.jobs)
        assert all(shares[job.batch_key] >= max(shares.values()) - 1 for job in self.waiting if job in alike)
        self.running.append(batch)

    @precondition(lambda self: self.running)
    @rule()
    def finish(self):
        self.queue.done(self.running.pop(0))

    @precondition(lambda self: self.waiting)
    @rule(data=st.data(), whole_front=st.booleans())
    def give_up(self, data, whole_front):
        chosen = data.draw(st.sampled_from(self.waiting))

        def abandoned(request):
            return whole_front or request == chosen.batch_key.request

        self.queue.drop(chosen.front, abandoned)
        self.waiting = [
            job for job in self.waiting if job.front != chosen.front or not abandoned(job.batch_key.request)
        ]

    @invariant()
    def nothing_is_lost_and_no_model_starves(self):
        assert len(self.queue) == len(self.waiting)
        assert max(self.passed_over.values(), default=0) < len(MODELS)


TestQueueing = Queueing.TestCase
TestQueueing.settings = settings(max_examples=80, derandomize=True, deadline=None, database=None)


def test_requests_of_all_fronts_take_turns_and_none_starves():
    queue = new_queue()
    by_key = {send(queue, 128, front=front)[0].batch_key for front in "ab"}
    assert Counter(job.batch_key for job in run_one(queue).jobs) == dict.fromkeys(by_key, 4)
    for _ in range(20):
        (single,) = send(queue, 1)
        assert {job.batch_key for job in run_one(queue).jobs} == {*by_key, single.batch_key}


def test_a_tensor_among_many_files_runs_next_and_does_not_break_up_their_batches():
    queue = new_queue()
    send(queue, 64)
    tensor = send(queue, 1, form="tensor")
    send(queue, 64)
    assert len(run_one(queue).jobs) == 8
    assert run_one(queue).jobs == tensor


def test_a_model_with_two_batches_in_flight_leaves_room_for_one_with_one():
    queue = new_queue()
    send(queue, 100)
    first, second = queue.take(), queue.take()
    waiting = send(queue, 1, "single")
    queue.done(first)
    assert queue.take() is None
    queue.done(second)
    assert queue.take().jobs == waiting


def test_a_model_that_goes_hands_back_what_waited_for_it():
    queue = new_queue()
    jobs = send(queue, 3)
    assert queue.remove_model("overlapping") == jobs
    assert not queue.put(jobs[0]) and queue.take() is None


def test_a_shortage_of_memory_that_keeps_coming_back_is_waited_out_for_longer():
    size = BatchSize(16)
    for lowered_at, pause in [(100, 5), (106, 10), (117, 20), (1000, 5)]:
        size.lower(8, lowered_at)
        assert (size.restore(lowered_at + pause), size.now) == (False, 8)
        assert (size.restore(lowered_at + pause + 0.1), size.now) == (True, 16)
