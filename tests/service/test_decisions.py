"""The supervisor's decisions, with no processes: a make-believe worker answers each command."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tripod.supervisor.devices import events
from tripod.supervisor.devices.comparison import compare
from tripod.supervisor.devices.decisions import decide
from tripod.supervisor.devices.state import Assignment, Deployment, DeviceState
from tripod.worker.messages import Loaded, Proven
from tripod_backends import Device, ImageInput, Limits, Model
from tripod_backends.load_state import LoadState

CARD = Device(id="cuda:0", backend="cuda", name="A card", kind="gpu", total_bytes=1 << 30)
LOADED = Loaded(
    engine="torch",
    precision="fp32",
    max_batch=8,
    in_flight=1,
    notes=(),
    seconds_per_image=0.01,
    sample=np.array([[1.0, 2.0]]),
    tolerance=1e-3,
    memo=LoadState(),
)


def assignment(name, **changes):
    model = Model(name=name, input=ImageInput(name="x", height=8, width=8), outputs=2, onnx_path=name)
    metadata = SimpleNamespace(outputs=2, feature_count=0)
    prepared = SimpleNamespace(
        model=model, activation="softmax", label_offset=0, framing=None, metadata=metadata, embedding=None
    )
    entry = SimpleNamespace(name=name, title=name, precision="fp32", decode="cpu", is_served=True)
    deployment = Deployment(key=name, entry=entry, prepared=prepared)
    return Assignment(**{"deployment": deployment, "fallback": False, "max_batch": 8, "memo": LoadState(), **changes})


class World:
    """A device with room for `room` images, over all its models' batches."""

    def __init__(self, room=1000):
        self.state = DeviceState(device=CARD, limits=Limits(), batch_seconds=15)
        self.room, self.held, self.asked, self.history = room, {}, None, []
        self.workers = itertools.count()
        self.send(events.Wanted())

    def send(self, event):
        self.state, commands = decide(self.state, event)
        self.history += commands
        for command in commands:
            if isinstance(command, events.Open | events.Close):
                self.held, self.asked = {}, None
            if isinstance(command, events.Open | events.Load | events.Unload):
                assert self.asked is None, "a worker is asked for one thing at a time"
                self.asked = command

    def answer(self, event=None):
        """As a sound worker would, unless `event` is given."""
        asked, self.asked = self.asked, None
        if event:
            self.send(event)
        elif isinstance(asked, events.Open):
            self.send(events.Opened(next(self.workers), 1))
        elif isinstance(asked, events.Unload):
            self.held.pop(asked.key, None)
            self.send(events.UnloadDone())
        elif (size := asked.load_request.model.max_batch) + sum(self.held.values()) > self.room:
            self.send(events.LoadRefused(reason="no room", short_bytes=0))
        else:
            assert asked.key not in self.held, "a model is loaded twice"
            self.held[asked.key] = size
            self.send(events.LoadDone(replace(LOADED, max_batch=size), 1))

    def settle(self, fault=lambda asked: None):
        for _ in range(200):
            if not self.asked:
                return self
            self.answer(fault(self.asked))
        raise AssertionError("it never comes to rest")

    def start(self, *names):
        self.settle().send(events.Started([*map(assignment, names)]))
        return self

    def phases(self):
        return {key: each.phase for key, each in self.state.assignments.items()}

    def pauses(self):
        return [each.after_seconds for each in self.history if isinstance(each, events.Open)]


def killing(key):
    return lambda asked: events.Lost("it crashed") if isinstance(asked, events.Load) and asked.key == key else None


@pytest.mark.parametrize(
    ("room", "held"),
    [(24, [8, 8, 8]), (17, [8, 8, 1]), (10, [8, 1, 1]), (3, [1, 1, 1]), (2, [1, 1])],
)
def test_every_model_fits_before_any_grows(room, held):
    world = World(room).start("a", "b", "c").settle()
    assert (world.state.phase, world.held) == ("ready", dict(zip("abc", held, strict=False)))
    assert (len([each for each in world.history if isinstance(each, events.Load)]) == 3) == (room == 24)


def test_a_model_that_kills_two_workers_is_left_out_and_the_others_load():
    world = World().start("a", "killer", "b").settle(killing("killer"))
    assert world.phases() == {"a": "ready", "killer": "failed", "b": "ready"}
    assert (world.state.phase, world.state.restarts, world.pauses()) == ("ready", 2, [0, 0, 0])


def test_a_model_that_has_worked_is_forgiven_two_crashes():
    world = World().start("a", "b").settle()
    world.send(events.Lost("it was killed"))
    for _ in range(2):
        world.answer()
        world.answer(events.Lost("it was killed"))
    assert world.settle().phases() == {"a": "ready", "b": "ready"}


def test_what_a_spoilt_load_learnt_goes_to_the_next_worker_and_is_no_crash():
    world = World().start("a")
    for number in range(5):
        memo = LoadState(failed_captures=((f"variant {number}", "it failed"),))
        world.answer(events.Lost("a capture failed", memo))
        world.answer()
    assert world.asked.load_request.model.memo == memo
    assert world.settle().phases() == {"a": "ready"}


def test_a_load_that_asks_for_a_new_worker_and_has_learnt_nothing_is_a_crash():
    world = World().start("a")
    for _ in range(2):
        world.answer(events.Lost("start again", LoadState()))
        world.answer()
    assert world.settle().phases() == {"a": "failed"}


def test_pauses_double_until_a_worker_has_computed_and_requests_wait_for_three_attempts():
    world, phases = World().start("a").settle(), []
    world.send(events.Lost("it was killed"))
    for _ in range(10):
        phases.append(world.state.phase)
        world.answer(events.NotOpened("the card is gone"))
    assert phases == ["recovering"] * 3 + ["failed"] * 7
    assert world.pauses()[1:] == pytest.approx([0.1 * 2**n for n in range(9)] + [30, 30])
    world.settle().send(Proven())
    world.send(events.Lost("it was killed"))
    assert (world.state.phase, world.pauses()[-1]) == ("recovering", 0.1)


def test_a_device_that_never_opened_is_tried_again_quietly_and_counts_no_restart():
    world = World()
    world.answer(events.NotOpened("busy"))
    assert world.asked is None
    world.start("a")
    for _ in range(5):
        world.answer(events.NotOpened("busy"))
    assert (world.state.phase, [each for each in world.history if isinstance(each, events.Log)]) == ("unavailable", [])
    assert (world.settle().state.phase, world.state.restarts) == ("ready", 0)


def test_a_new_worker_whose_answers_have_changed_is_not_trusted():
    world = World().start("a").settle()
    world.send(compare({"cuda:0": world.state.assignments["a"]}, auto=False)["cuda:0"])
    world.send(events.Lost("a probe failed"))
    world.answer()
    world.answer(events.LoadDone(replace(LOADED, sample=np.array([[2.0, 1.0]])), 1))
    world.answer()
    assert (world.state.phase, type(world.asked)) == ("recovering", events.Open)
    assert "differ" in world.state.reason
    assert world.settle().phases() == {"a": "ready"}


@pytest.mark.parametrize(
    ("change", "auto", "left_out", "cpu_stands_by"),
    [
        ({"seconds_per_image": 0.012}, True, None, True),
        ({"seconds_per_image": 0.02}, True, "unused", False),
        ({"seconds_per_image": 0.02}, False, None, True),
        ({"sample": np.array([[2.0, 1.0]])}, True, "failed", True),
    ],
)
def test_a_gpu_must_agree_with_the_cpu_and_under_auto_keep_up_with_it(change, auto, left_out, cpu_stands_by):
    gpu = assignment("a", phase="ready", loaded=replace(LOADED, **change))
    verdicts = compare({"cuda:0": gpu, "cpu": replace(gpu, loaded=LOADED, fallback=True)}, auto=auto)
    assert (verdicts["cuda:0"].left_out or [None])[0] == left_out
    assert (verdicts["cpu"].left_out, verdicts["cpu"].fallback) == (None, cpu_stands_by)


class Supervising(RuleBasedStateMachine):
    """Whatever happens, the state tells the truth about the worker, and a device that is left alone gets ready."""

    @initialize(room=st.integers(1, 30), models=st.integers(0, 3))
    def start(self, room, models):
        self.names = map(str, itertools.count())
        self.world = World(room).start(*itertools.islice(self.names, models))

    @precondition(lambda self: self.world.asked)
    @rule(times=st.integers(1, 4))
    def answer(self, times):
        for _ in range(times):
            if self.world.asked:
                self.world.answer()

    @precondition(lambda self: isinstance(self.world.asked, events.Open | events.Load))
    @rule()
    def refuse(self):
        opening = isinstance(self.world.asked, events.Open)
        self.world.answer(events.NotOpened("no") if opening else events.LoadRefused(reason="no"))

    @precondition(lambda self: self.world.state.worker is not None)
    @rule()
    def lose(self):
        self.world.answer(events.Lost("it was killed"))

    @precondition(lambda self: self.world.state.phase != "starting")
    @rule()
    def assign(self):
        self.world.send(events.Assigned(assignment(next(self.names))))

    @precondition(lambda self: self.world.state.phase != "starting" and self.world.state.assignments)
    @rule(data=st.data())
    def withdraw(self, data):
        self.world.send(events.Withdrawn(data.draw(st.sampled_from([*self.world.state.assignments]))))

    @precondition(lambda self: self.world.state.phase == "ready" and self.world.state.assignments)
    @rule(data=st.data(), size=st.integers(1, 16))
    def resize(self, data, size):
        self.world.send(events.Resized(data.draw(st.sampled_from([*self.world.state.assignments])), size))

    @rule()
    def tick(self):
        for command in decide(self.world.state, events.Tick())[1]:
            assert command.key in self.world.held

    @invariant()
    def what_is_offered_is_loaded(self):
        world = self.world
        if world.state.phase == "ready":
            assert {key for key, phase in world.phases().items() if phase == "ready"} <= set(world.held)
        else:
            assert world.asked, "nothing is being done to bring the device back"

    def teardown(self):
        if world := getattr(self, "world", None):
            world.room = 1000
            state = world.settle().state
            assert state.phase == "ready" and "loading" not in world.phases().values()
            assert world.held == {key: each.max_batch for key, each in state.assignments.items() if not each.reason}
            assert not any(map(state.is_working_on, state.assignments))
            world.send(events.Stopped("done"))
            assert decide(world.state, events.Lost("late")) == (world.state, [])


TestSupervising = Supervising.TestCase
TestSupervising.settings = settings(max_examples=200, derandomize=True, deadline=None, database=None)
