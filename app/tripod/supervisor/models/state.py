"""All that is known of the served models. Only `decisions.decide` makes a new state from an old one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tripod.supervisor.catalogue import Entry, Listed
from tripod.supervisor.devices.state import Assignment, Deployment, DeviceState
from tripod.supervisor.models.events import Change, Need, Reply, Wanted
from tripod.supervisor.plan import Choice, Selection
from tripod.supervisor.routes import ServedModel, placement

Phase = Literal["on_disk", "importing", "loading", "ready", "draining", "unloading", "failed", "refused"]
"""The first six form a cycle. A `failed` version could not be imported, and every device rejected a `refused` one."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Version:
    """One version of a model, as its files were at one time. New files make a new `Version`, with a new `id`."""

    id: int
    entry: Entry
    phase: Phase = "on_disk"
    deployment: Deployment | None = None
    failure: str | None = None
    """Why its files cannot be served as they are now. An earlier state of those files may still be serving."""
    learnt: Mapping[str, Assignment] = field(default_factory=dict)
    """What its earlier loads found out, by device, which makes the next load quick."""
    no_room: Mapping[str, bool] = field(default_factory=dict)
    """The devices on which its latest load could make no room, each with whether that load was allowed to evict."""
    used_at: float = 0
    safe_until: float = 0

    @property
    def key(self) -> str:
        assert self.deployment is not None
        return self.deployment.key

    @property
    def is_broken(self) -> bool:
        return self.phase in ("failed", "refused")

    @property
    def is_routed(self) -> bool:
        """Whether new requests go to the version's devices. For a refused version they get each device's reason."""
        return self.phase in ("ready", "refused")


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    """One served name. `versions` holds the id for each version number, and `default` is one of those numbers."""

    listed: Listed
    versions: Mapping[str, int]
    default: str
    chosen: str | None = None
    """The version that a client has rolled back to. It stands while the folder's default is in `passed_over`."""
    passed_over: frozenset[str] = frozenset()

    def still_passed_over(self, listed: Listed) -> frozenset[str]:
        """Returns the versions that a rollback passes over in a newer listing. A new promotion ends the rollback."""
        is_promotion = listed.promoted not in (None, self.listed.promoted)
        return frozenset() if is_promotion else self.passed_over.intersection(listed.versions)


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a `Change` has come. Its `candidate` is the version that is being loaded to become the default."""

    candidate: int | None = None
    needs_primary: bool = False
    error: str | None = None
    reply: Reply | None = None
    """Set once the change is made, and sent once the versions that it retired are out of memory."""


@dataclass(frozen=True, slots=True)
class Move:
    """A version's place in a device's queue. `is_due` says that a load, or another try at one, is worth while."""

    version_id: int
    is_due: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """Every model and version. `versions` includes candidates, and retired versions until they are unloaded."""

    idle_seconds: float | None = None
    versions: Mapping[int, Version] = field(default_factory=dict)
    next_id: int = 0
    models: Mapping[str, Model] = field(default_factory=dict)
    unloaded: frozenset[str] = frozenset()
    """The names that a client has taken out of service. Following the folders does not bring them back."""
    waiters: tuple[Wanted, ...] = ()
    changes: Mapping[Change, Progress] = field(default_factory=dict)
    queues: Mapping[str, tuple[Move, ...]] = field(default_factory=dict)
    surveys: frozenset[str | None] = frozenset()
    """The `device_id` of each `Survey` that the fronts have not answered yet."""
    short_of_memory_at: float = float("-inf")

    def find(self, name: str, number: str | None = None) -> Version | None:
        """Returns the version that a request means. Clients say "1" for a model whose versions they do not know."""
        model = self.models.get(name)
        if model is None or (number not in model.versions and number not in (None, "", "1")):
            return None
        return self.versions[model.versions.get(number or "", model.versions[model.default])]

    def is_pinned(self, version: Version) -> bool:
        return version.entry.pinned and self.find(version.entry.name) is version

    def candidates(self) -> dict[int, Change]:
        return {each.candidate: change for change, each in self.changes.items() if each.candidate is not None}

    def needs(self) -> dict[int, Need]:
        """Returns the most that any waiting caller needs of each version, by id."""
        waiters = sorted(self.waiters, key=lambda each: (each.need != "import", each.need == "load"))
        needs = {found.id: each.need for each in waiters if (found := self.find(each.name, each.number))}
        return needs | dict.fromkeys(self.candidates(), "load")


@dataclass(frozen=True, slots=True, kw_only=True)
class World:
    """What decisions about models read but do not own: the devices, the time, and whether start-up is over."""

    devices: Mapping[str, DeviceState]
    choices: Mapping[Selection, Choice]
    now: float
    started: bool

    def choice(self, entry: Entry) -> Choice:
        """Returns a model's devices, without those that were closed because every model was faster elsewhere."""
        choice = self.choices[entry.selection]
        primary, fallback = (
            tuple(device for device in devices if self.devices[device.id].phase != "unused")
            for devices in (choice.primary, choice.fallback)
        )
        return replace(choice, primary=primary or fallback, fallback=fallback if primary else ())

    def troubles(self, entry: Entry, *working: str) -> str | None:
        """Returns why none of a model's devices is in a `working` phase, or None if one is."""
        states = [self.devices[device.id] for device in self.choice(entry).devices]
        if any(state.phase in working for state in states):
            return None
        return "; ".join(f"{state.device.id}: {state.reason or state.phase}" for state in states)

    def assignments(self, key: str) -> dict[str, Assignment]:
        return {name: state.assignments[key] for name, state in self.devices.items() if key in state.assignments}

    def short(self, key: str, *, fallback: bool) -> list[str]:
        """Returns the primary devices, or the fallback devices, that have no memory for a model."""
        found = self.assignments(key).items()
        return [name for name, each in found if each.short_bytes is not None and each.fallback == fallback]

    def served(self, version: Version) -> ServedModel:
        assert version.deployment is not None
        key, entry, prepared = version.key, version.deployment.entry, version.deployment.prepared
        states = [self.devices[device.id] for device in self.choices[entry.selection].devices]
        placements = tuple(placement(state, key) for state in states if key in state.assignments)
        return ServedModel(key=key, name=entry.name, entry=entry, prepared=prepared, placements=placements)
