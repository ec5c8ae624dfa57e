"""The decisions about models, with no processes: make-believe workers, fronts and importers answer in any order."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.service.test_decisions import LOADED
from tripod.supervisor.catalogue import Listed
from tripod.supervisor.devices import decisions as device_decisions
from tripod.supervisor.devices import events as device_events
from tripod.supervisor.devices.state import Deployment, DeviceState
from tripod.supervisor.models import events, views
from tripod.supervisor.models.decisions import decide
from tripod.supervisor.models.eviction import BUSY
from tripod.supervisor.models.state import State, World
from tripod.supervisor.plan import Choice
from tripod.worker.messages import Status
from tripod_backends import Device, ImageInput, Limits, Memory, Model

CARD, CPU = (Device(id=name, backend=name, name=name, kind="gpu", total_bytes=0) for name in ("card", "cpu"))
CHOICES = {
    "card": Choice(primary=(CARD,), fallback=(), auto=False),
    "cpu": Choice(primary=(CPU,), fallback=(), auto=False),
    "both": Choice(primary=(CARD, CPU), fallback=(), auto=False),
    "standby": Choice(primary=(CARD,), fallback=(CPU,), auto=False),
}
IMAGE_BYTES = 10


class Files(SimpleNamespace):
    """Stands for a catalogue's entry. A `fault` is met at the `import`, at the `load`, or only on the `card`."""

    def batch_size(self, usual):
        return self.batch


def listed(name, *numbers, faults=None, **options):
    usual = {"selection": "card", "pinned": False, "batch": 1, "weight": 100, "precision": "fp32", "decode": "cpu"}
    usual |= {"name": name, "title": name, "numbered": True, "is_served": True}
    load_request = [str(number) for number in sorted(numbers or [1], reverse=True)]
    versions = {n: Files(version=n, fault=(faults or {}).get(int(n)), **usual | options) for n in load_request}
    return Listed(name=name, versions=versions, eager=load_request[:1], candidates=load_request, in_folder=True)


class Server:
    """Keeps every command that is under way in `work`, and checks the invariants after every event."""

    def __init__(self, *models, room=250, idle_seconds=None):
        self.state, self.now, self.room = State(idle_seconds=idle_seconds), 0, room
        self.devices = {d.id: DeviceState(device=d, limits=Limits(), batch_seconds=15) for d in (CARD, CPU)}
        self.memory = {name: {} for name in self.devices}
        self.work, self.waiting, self.replies, self.evicted = [], set(), {}, []
        self.leases, self.used_at, self.numbers = Counter(), {}, itertools.count()
        self.hung, self.failed_opens = set(), Counter()
        for name in self.devices:
            self.tell(name, device_events.Wanted())
        self.send(events.Started([]))
        for each in models:
            self.change(each, "rescan")
        self.settle()

    def tell(self, name, event):
        self.devices[name], commands = device_decisions.decide(self.devices[name], event)
        self.work += [(name, each) for each in commands if not isinstance(each, device_events.Log)]

    def send(self, event):
        if isinstance(event, events.Wanted | events.Change):
            self.waiting.add(event)
        world = World(devices=dict(self.devices), choices=CHOICES, now=self.now, started=True)
        self.state, commands = decide(self.state, event, world)
        for command in commands:
            match command:
                case events.TellDevice(name, news):
                    self.tell(name, news)
                case events.Count("eviction", entry):
                    assert not (entry.pinned and self.default(entry.name) == entry.version and not self.state.changes)
                    self.evicted.append(entry.name)
                case events.Import() | events.Drain():
                    self.work.append(("importer" if isinstance(command, events.Import) else "fronts", command))
                case events.Survey():
                    self.work.append(("fronts", (command, self.now)))
        self.routes = views.routes(self.state, replace(world, devices=self.devices))
        for reply in [each for each in commands if isinstance(each, events.Reply)]:
            self.waiting.remove(reply.request)
            self.replies[reply.request] = reply
            if getattr(reply.request, "need", None) == "load" and not reply.error:
                self.request(reply.request.name, reply.request.number, was_waiting=True)
        self.check()
        return event

    def check(self):
        assert self.leases.keys() <= self.routes.by_key.keys(), "a model with a request has left the routes"
        for key, model in self.routes.by_key.items():
            assert all(key in self.memory[each.device.id] for each in model.placements if each.ready)
        # A worker refuses what does not fit, so the budget holds if none of its memory is forgotten or promised twice.
        holders = [
            each for each in self.state.versions.values() if each.phase not in ("on_disk", "importing", "failed")
        ]
        for name, device in self.devices.items():
            assert self.memory[name].keys() <= {each.key for each in holders}, "memory is held for no version"
            ready = [each for each in device.assignments.values() if each.phase == "ready"]
            assert device.phase != "ready" or sum(each.loaded.size_bytes for each in ready) <= self.room

    def request(self, name, number=None, *, was_waiting=False):
        """A front takes a lease on a model in the routes, and asks for any other."""
        model = self.routes.models.get(name)
        route = model and (model.versions.get(number) if number not in (None, "1") else model.version(number))
        if route and route.key:
            self.leases[route.key] += 1
        elif route and route.state != "failed":
            assert not was_waiting, "a request was told to go ahead, but its model is not in the routes"
            self.send(events.Wanted(name, number, "load"))
        return self

    def finish_requests(self, *keys):
        for key in keys or [*self.leases]:
            del self.leases[key]
            self.used_at[key] = self.now

    def change(self, model, cause, number=None):
        return self.send(events.Change(model.name, model, cause, number))

    def possible(self):
        held = [each for each in self.work if isinstance(each[1], events.Drain) and each[1].key in self.leases]
        return [each for each in self.work if each[0] not in self.hung and each not in held]

    def do(self, job):
        self.now += 0.01
        self.work = [each for each in self.work if each is not job]
        match job[1]:
            case events.Import(version_id, entry, earlier):
                self.send(
                    events.Imported(version_id, "cut off" if entry.fault == "import" else earlier or self.deploy(entry))
                )
            case events.Drain(version_id):
                self.send(events.Drained(version_id))
            case (survey, asked_at):
                used_at = self.used_at | dict.fromkeys(self.leases, BUSY)
                self.send(events.UseReported(survey.device_id, asked_at, used_at))
            case command:
                self.report(job[0], self.on_worker(job[0], command))

    def deploy(self, entry):
        image, sizes = ImageInput(name="x", height=8, width=8), {"activation_bytes_per_image": IMAGE_BYTES}
        model = Model(name=entry.name, input=image, outputs=2, onnx_path="x", weight_bytes=entry.weight, **sizes)
        metadata = SimpleNamespace(outputs=2, feature_count=0)
        prepared = SimpleNamespace(model=model, activation="none", label_offset=0, metadata=metadata, embedding=None)
        return Deployment(key=f"{entry.name}#{next(self.numbers)}", entry=entry, prepared=prepared)

    def on_worker(self, name, command):
        held = self.memory[name]
        if isinstance(command, device_events.Open):
            held.clear()
            self.failed_opens[name] -= 1
            is_back = self.failed_opens[name] < 0
            return device_events.Opened(next(self.numbers), 1) if is_back else device_events.NotOpened("it is gone")
        if isinstance(command, device_events.Unload):
            held.pop(command.key, None)
            return device_events.UnloadDone()
        assert command.key not in held, "a model is loaded twice"
        model, assignment = command.load_request.model, self.devices[name].assignments.get(command.key)
        if assignment and assignment.deployment.entry.fault in ("load", name):
            return device_events.LoadRefused(reason="its scores are not finite")
        free_bytes = self.room - sum(held.values()) - model.weight_bytes
        if free_bytes < IMAGE_BYTES:
            return device_events.LoadRefused(reason="no room", short_bytes=IMAGE_BYTES - free_bytes)
        size = min(model.max_batch, free_bytes // IMAGE_BYTES)
        memo = model.memo
        if model.name == "m":  # As on a card, its batch size is measured once, within a quarter of the free memory.
            size = min(size, memo.tuned_batch or max(1, free_bytes // IMAGE_BYTES // 4))
            memo = replace(memo, tuned_batch=memo.tuned_batch or size)
        held[command.key] = model.weight_bytes + size * IMAGE_BYTES
        return device_events.LoadDone(replace(LOADED, max_batch=size, memo=memo, size_bytes=held[command.key]), 0.05)

    def report(self, name, event):
        memory = Memory(limit_bytes=self.room, used_bytes=sum(self.memory[name].values()), enforced=True)
        self.tell(name, Status(memory=memory, sensors={}))
        self.tell(name, event)
        self.send("devices_changed")

    def lose(self, name, failed_opens):
        self.failed_opens[name] = failed_opens
        if self.devices[name].worker is not None:
            self.memory[name], self.work = {}, [each for each in self.work if each[0] != name]
            self.report(name, device_events.Lost("it was killed"))

    def settle(self, *, busy=()):
        for _ in range(3000):
            for key in [key for key in self.leases if key.partition("#")[0] not in busy]:
                self.finish_requests(key)
            if not (possible := self.possible()):
                return self
            self.do(possible[0])
        raise AssertionError("it never comes to rest")

    def wait(self, seconds):
        self.now += seconds
        self.send("time_passed")
        return self

    def ask(self, names, **options):
        for name in names:
            self.request(name).settle(**options)
        return self

    def default(self, name):
        return self.routes.models[name].default.version

    def loaded(self):
        return "".join(sorted(name for name, each in self.routes.models.items() if each.default.state == "ready"))


def random_model(rng, name):
    numbers = rng.sample([1, 2, 3], rng.randint(1, 3))
    faults = {number: rng.choice([None] * 9 + ["import", "load", "card"]) for number in numbers}
    options = {
        "weight": rng.choice([40, 100, 100, 200, 900]),
        "batch": rng.choice([1, 8]),
        "pinned": rng.random() < 0.1,
    }
    return listed(name, *numbers, faults=faults, selection=rng.choice([*CHOICES]), **options)


@pytest.mark.parametrize(
    "seeds", [[*range(27), 49, 66, 76], pytest.param(range(1000), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_whatever_happens_the_budget_holds_no_route_dangles_and_every_caller_is_answered(seeds):
    evictions = 0
    for seed in seeds:
        print("seed", seed)
        rng = random.Random(seed)
        folder = {name: random_model(rng, name) for name in "abcde"}
        server = Server(*folder.values(), room=rng.choice([150, 250, 400]), idle_seconds=rng.choice([None, 2]))
        for _ in range(200):
            name, dice = rng.choice([*folder]), rng.randrange(100)
            if dice < 55 and (possible := server.possible()):
                server.do(rng.choice(possible))
            elif dice < 72:
                server.request(name, rng.choice([None, None, "1", "2"]))
            elif dice < 84 and server.leases:
                server.finish_requests(rng.choice([*server.leases]))
            elif dice < 88:
                server.wait(rng.choice([0.5, 4]))
            elif dice < 91:
                server.send(events.Wanted(name, None, rng.choice(["import", "load_if_room"])))
            elif dice < 94:
                folder[name] = random_model(rng, name)
                server.change(folder[name], rng.choice(["rescan", "watch"]))
            elif dice < 97:
                server.change(folder[name], "client", rng.choice(folder[name].candidates))
            elif dice < 98:
                server.send(events.Change(name, None, rng.choice(["client", "rescan"])))
            else:
                server.lose(rng.choice([*server.devices]), failed_opens=rng.choice([0, 0, 1, 4]))
        state = server.settle().state
        assert not (server.waiting or state.waiters or state.changes or state.queues or state.surveys)
        assert state.versions.keys() == {each for model in state.models.values() for each in model.versions.values()}
        assert {each.phase for each in state.versions.values()} <= {"on_disk", "ready", "failed", "refused"}
        for name, held in server.memory.items():
            routed = server.routes.by_key.items()
            assert held.keys() == {
                k for k, model in routed for p in model.placements if p.ready and p.device.id == name
            }
        evictions += len(server.evicted)
    assert evictions > len(seeds), "the sequences were too gentle to prove anything"


def test_the_least_recently_used_model_is_evicted_and_a_pinned_one_never():
    server = Server(*map(listed, "abc"), listed("d", pinned=True), room=350).ask("dab")
    for name, left in [("b", "abd"), ("a", "abd"), ("c", "acd"), ("b", "bcd"), ("c", "bcd"), ("a", "acd")]:
        server.now += 1
        assert server.ask(name).loaded() == left


def test_a_model_that_can_never_fit_evicts_nothing():
    server = Server(listed("a"), listed("h", weight=900)).ask("ah")
    assert (server.loaded(), server.routes.models["h"].default.state, server.evicted) == ("a", "failed", [])


def test_a_load_that_only_takes_spare_room_evicts_nothing():
    server = Server(*map(listed, "ab"), room=150).ask("a")
    server.send(events.Wanted("b", None, "load_if_room"))
    assert (server.settle().loaded(), server.routes.models["b"].default.state) == ("a", "on_disk")


@pytest.mark.parametrize("hung", ["card", "importer"])
@pytest.mark.parametrize("selection", ["card", "both", "standby"])
def test_nothing_that_hangs_elsewhere_holds_up_a_devices_loads(hung, selection):
    others = [listed(name, selection="cpu") for name in "bcde"]
    server = Server(listed("a", selection=selection), *others, room=350).ask("bcde")
    server.hung.add(hung)
    server.request("a").settle()
    server.change(listed("a", 1, 2, selection=selection), "client", "2")
    server.settle().request("b")
    for job in [each for each in server.work if getattr(each[1], "earlier", None)]:
        server.do(job)  # An import that is intact needs no importer.
    assert "b" in server.settle().loaded() and "a" not in server.loaded()


@pytest.mark.parametrize(("fault", "evicted"), [(None, []), ("card", ["b"])])
def test_a_fallback_makes_room_only_for_a_model_that_no_primary_device_takes(fault, evicted):
    server = Server(listed("a", selection="standby", faults={1: fault}), listed("b", selection="cpu"), room=150)
    server.ask("b").hung.add("card")
    server.ask("a").hung.clear()
    assert ("a" in server.settle().loaded(), server.evicted) == (True, evicted)


def test_a_batch_size_that_was_measured_in_tight_memory_is_measured_again_once_there_is_room():
    def batch():
        return server.routes.placed()[-1].placements[0].max_batch

    server = Server(listed("a", weight=700), listed("m", batch=128), room=1000).ask("am")
    assert (batch(), server.wait(5).work) == (4, [])
    server.send(events.Change("a", None, "client"))
    server.settle().wait(5).settle()
    assert (batch(), server.wait(5).work) == (22, [])


def test_a_silent_front_is_not_idle():
    server = Server(listed("a"), idle_seconds=1).ask("a")
    server.hung.add("fronts")
    server.wait(0.5).settle().wait(60).hung.clear()
    assert server.settle().wait(0.2).settle().loaded() == "a"
    assert server.wait(1).settle().loaded() == ""


def test_a_busy_model_is_never_idle():
    server = Server(listed("a"), idle_seconds=1).ask("a", busy="a")
    assert server.wait(60).settle(busy="a").loaded() == "a"


@pytest.mark.parametrize("is_evicted", [False, True])
@pytest.mark.parametrize("fault", ["import", "load"])
@pytest.mark.parametrize("broken_first", [False, True])
def test_a_roll_back_outlasts_a_broken_version_and_ends_with_a_sound_one(is_evicted, fault, broken_first):
    sound, broken = listed("a", 1, 2), listed("a", 1, 2, 3, faults={3: fault})
    server = Server(broken if broken_first else sound, listed("b"), room=150).ask("a")
    assert server.default("a") == "2"
    server.change(broken if broken_first else sound, "client", "1")
    for folder, default in [(broken, "1"), (sound, "1"), (listed("a", 1, 2, 3), "3"), (sound, "2")]:
        server.settle().ask("b" * is_evicted).change(folder, "rescan")
        assert (server.settle().ask("a").default("a"), server.loaded()) == (default, "a")


def test_a_replacement_that_runs_only_on_the_fallback_is_refused():
    server = Server(listed("a", selection="standby")).ask("a")
    change = server.change(listed("a", 1, 2, selection="standby", faults={2: "card"}), "client", "2")
    assert "not finite" in server.settle().replies[change].error
    assert (server.default("a"), [len(held) for held in server.memory.values()]) == ("1", [1, 1])
