"""Takes a version from phase to phase. No other module writes a version's state."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from logging import ERROR, INFO, WARNING
from typing import Any

from tripod.supervisor.catalogue import Entry
from tripod.supervisor.devices import decisions as device_decisions
from tripod.supervisor.devices import events as device_events
from tripod.supervisor.devices.comparison import compare
from tripod.supervisor.devices.state import Assignment, Deployment
from tripod.supervisor.models import events, eviction
from tripod.supervisor.models.state import Model, Move, State, Version, World
from tripod.supervisor.plan import usual_batch
from tripod.supervisor.routes import ServedModel


class Draft:
    """The next state and its commands, while one call of `decide` works them out. The old state is never changed."""

    def __init__(self, state: State, world: World) -> None:
        self.state, self.world = state, world
        self.commands: list[events.Command] = []

    def update(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)

    def log(self, level: int, text: str) -> None:
        self.commands.append(device_events.Log(level, text))

    def tell(self, device_id: str, event: device_events.Event) -> None:
        """Command a device. The rest of this decision sees the device as the command will leave it."""
        device, _ = device_decisions.decide(self.world.devices[device_id], event)
        self.world = replace(self.world, devices={**self.world.devices, device_id: device})
        self.commands.append(events.TellDevice(device_id, event))

    def reply(self, waiters: Sequence[events.Wanted], error: str | None = None) -> None:
        self.update(waiters=tuple(each for each in self.state.waiters if each not in waiters))
        self.commands += [events.Reply(each, error) for each in waiters]

    def progress(self, change: events.Change, **changes: Any) -> None:
        self.update(changes={**self.state.changes, change: replace(self.state.changes[change], **changes)})

    def _write(self, version: Version, **changes: Any) -> Version:
        version = replace(self.state.versions.get(version.id, version), **changes)
        self.update(versions={**self.state.versions, version.id: version})
        return version

    def create(self, entry: Entry, failure: str | None = None) -> Version:
        if self.world.started and entry.selection not in self.world.choices:
            failure = f"{entry.name} needs devices that no model used at the start; restart the server"
            self.log(ERROR, failure)
        self.update(next_id=self.state.next_id + 1)
        phase = "failed" if failure else "on_disk"
        return self._write(Version(id=self.state.next_id, entry=entry), phase=phase, failure=failure)

    def note_failure(self, version: Version, failure: str | None) -> None:
        """Record whether the newer files of a version that goes on serving are broken."""
        self._write(version, failure=failure)

    def note_use(self, used_at: Mapping[str, float], silent_seconds: float) -> None:
        """Record the fronts' use. The time that they took to answer is unknown, so it does not count as idle."""
        versions = dict(self.state.versions)
        for each in [each for each in versions.values() if each.phase == "ready"]:
            latest = max(each.used_at, used_at.get(each.key, 0)) + silent_seconds
            versions[each.id] = replace(each, used_at=min(latest, self.world.now))
        self.update(versions=versions)

    def start_import(self, version: Version) -> None:
        self._write(version, phase="importing")
        self.commands.append(events.Import(version.id, version.entry, version.deployment))

    def finish_import(self, version: Version, result: Deployment | str) -> None:
        if isinstance(result, str):
            if version.id not in self.state.candidates():  # A change reports its own failure.
                self.log(ERROR, f"{version.entry.title} is not served: {result}")
            self._write(version, phase="failed", failure=result, deployment=None)
            self.review_default(version.entry.name)
            return
        learnt = version.learnt if result is version.deployment else {}
        version = self._write(version, phase="on_disk", deployment=result, entry=result.entry, learnt=learnt)
        if self.state.needs().get(version.id, "import") != "import":
            self._write(version, phase="loading", no_room={})
            self._enqueue(version, [device.id for device in self.world.choice(version.entry).devices])

    def load_first(self, versions: Sequence[Version]) -> None:
        """Give each device all of its first models at once, so that every model fits before any batch grows."""
        plans = [self.assignments(self._write(each, phase="loading")) for each in versions]
        for name in self.world.devices:
            self.tell(name, device_events.Started([each[name] for each in plans if name in each]))

    def assignments(self, version: Version) -> dict[str, Assignment]:
        """Returns what each of a version's devices is asked to load, by device id."""
        assert version.deployment is not None
        choice, found = self.world.choice(version.entry), {}
        for device in choice.devices:
            size, earlier = version.entry.batch_size(usual_batch(device)), version.learnt.get(device.id)
            found[device.id] = Assignment(
                deployment=version.deployment,
                fallback=device in choice.fallback,
                max_batch=size,
                wanted_batch=size,
                memo=earlier.memo if earlier else version.deployment.prepared.model.memo,
                known=earlier.known if earlier else None,
                sized_in_bytes=earlier.sized_in_bytes if earlier else 0,
            )
        return found

    def _enqueue(self, version: Version, device_ids: Iterable[str]) -> None:
        # A version joins all its queues at once and holds no memory yet, so two loads never wait for each other.
        queues = self.state.queues
        self.update(queues={**queues, **{name: (*queues.get(name, ()), Move(version.id)) for name in device_ids}})

    def note_no_room(self, version: Version, device_id: str, *, could_evict: bool) -> None:
        self._write(version, no_room={**version.no_room, device_id: could_evict})

    def advance(self, version: Version) -> None:
        """End the phase of a loading or unloading version, if the devices have done their part."""
        is_queued = any(move.version_id == version.id for queue in self.state.queues.values() for move in queue)
        devices = self.world.devices.values()
        if is_queued or any(each.phase == "starting" or each.is_working_on(version.key) for each in devices):
            return
        if version.phase == "unloading":
            self._write(version, phase="on_disk")
            return
        untried = [name for name in self.world.short(version.key, fallback=True) if name not in version.no_room]
        if untried and self.world.started and not self.world.served(version).ready:
            self._enqueue(version, untried)  # No primary device took it, so a fallback may make room after all.
        elif eviction.belongs_on_disk(self.state, self.world, version):
            self.log(INFO, f"{version.entry.title} waits on disk, because memory is full; a request loads it")
            self.reply([each for each in self._waiters(version) if each.need != "load"])
            self.unload(version)
        else:
            self._finish_load(version)

    def _finish_load(self, version: Version) -> None:
        assignments, now = self.world.assignments(version.key), self.world.now
        for device_id, verdict in compare(assignments, auto=self.world.choice(version.entry).auto).items():
            self.tell(device_id, verdict)
        model, change = self.world.served(version), self.state.candidates().get(version.id)
        self._log_placements(model, is_news=not version.learnt)
        if change and not (model.on_primary if self.state.changes[change].needs_primary else model.ready):
            self.progress(change, error=model.failure)
            self.unload(version)
        elif model.has_failed and version.learnt:  # It has worked before, so the next request tries again.
            self.reply(self._waiters(version), model.failure)
            self.unload(version)
        elif model.has_failed:
            self._write(version, phase="refused", failure=model.failure)
            if self.world.started:
                self.log(ERROR, model.failure)
        else:
            load_seconds = max(each.load_seconds for each in assignments.values())
            self._write(version, phase="ready", used_at=now, safe_until=now + load_seconds)
            self.commands.append(events.Count("load", version.entry))
        self.review_default(version.entry.name)

    def _waiters(self, version: Version) -> list[events.Wanted]:
        return [each for each in self.state.waiters if self.state.find(each.name, each.number) is version]

    def _log_placements(self, model: ServedModel, *, is_news: bool) -> None:
        for each in model.placements:
            device, name, loaded = each.device, model.entry.title, each.loaded
            if each.phase == "ready" and loaded:
                role = "stands by on" if each.fallback and model.on_primary else "runs on"
                how = f"{loaded.engine}, {loaded.precision}, batches of up to {each.max_batch}"
                self.log(INFO, f"{name} {role} {device.id} ({device.name}): {how}{', as fallback' * each.fallback}")
                for note in loaded.notes if is_news else ():
                    self.log(INFO, f"{name} on {device.id}: {note}")
            elif each.reason and model.ready:  # Otherwise the reasons are in the error that follows.
                self.log(WARNING, f"{name} is not on {each.trouble}")

    def evict(self, version: Version, reason: str) -> None:
        self.log(INFO, f"Unloading {version.entry.title}, because {reason}; a request loads it again")
        self.commands.append(events.Count("eviction", version.entry))
        self.drain(version)

    def drain(self, version: Version) -> None:
        """Send a version no new requests. It stays in memory until the fronts have finished those that they have."""
        self._write(version, phase="draining")
        self.commands.append(events.Drain(version.id, version.key))

    def unload(self, version: Version) -> None:
        assignments = self.world.assignments(version.key)
        learnt = {name: each for name, each in assignments.items() if each.known}
        self._write(version, phase="unloading", learnt={**version.learnt, **learnt})
        for device_id in assignments:
            self.tell(device_id, device_events.Withdrawn(version.key))

    def retire_unlisted(self) -> None:
        """Drain the versions that belong to no model or change any more, and forget them once they are unloaded."""
        listed = set(self.state.candidates()).union(*(model.versions.values() for model in self.state.models.values()))
        for version in [self.state.versions[each] for each in sorted(self.state.versions.keys() - listed)]:
            if version.is_routed:
                self.drain(version)
            elif version.phase in ("on_disk", "failed"):
                self.update(versions={key: each for key, each in self.state.versions.items() if key != version.id})

    def review_default(self, name: str, model: Model | None = None) -> None:
        """Store a model, replacing a broken default by a sound version, and forgetting a rollback that has ended."""
        if (model := model or self.state.models.get(name)) is None:
            return
        versions = {number: self.state.versions[each] for number, each in model.versions.items()}
        default, listed = versions[model.default], model.listed
        has_moved_on = default.phase == "ready" and model.default == listed.default not in model.passed_over
        if has_moved_on or model.chosen not in listed.versions:
            model = replace(model, chosen=None, passed_over=frozenset())
        lower = [number for number in listed.candidates if int(number) < int(model.default)]
        if default.is_broken and (sound := [n for n in (model.chosen, *lower) if n and not versions[n].is_broken]):
            model = replace(model, default=sound[0])
            self.log(WARNING, f"{default.entry.title} is broken, so the default is version {model.default}")
        self.update(models={**self.state.models, name: model})
