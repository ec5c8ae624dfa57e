"""Chooses which model is evicted from a full device or has its batches cut, and when those batches grow back."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tripod.supervisor.devices.state import Assignment, DeviceState
from tripod.supervisor.models.state import State, Version, World

BUSY = math.inf


@dataclass(frozen=True, slots=True, kw_only=True)
class Use:
    """A loaded model's use. `used_at` is `BUSY` while it has requests, and a busy model stays until `safe_until`."""

    used_at: float
    safe_until: float = 0
    pinned: bool = False


@dataclass(frozen=True, slots=True)
class Resize:
    """Load a model again, for batches of another size."""

    key: str
    max_batch: int


@dataclass(frozen=True, slots=True)
class Evict:
    """Let a model finish its requests, and unload it."""

    key: str


@dataclass(frozen=True, slots=True)
class Wait:
    """Evict nothing yet. Every model that could go is busy, and has worked for less time than it took to load."""

    seconds: float


def uses(state: State, busy: Collection[int]) -> dict[str, Use]:
    """Returns the use of every version that holds memory, by key. A version that is loading counts as busy."""
    return {
        each.key: Use(
            used_at=BUSY if each.id in busy or each.phase == "loading" else each.used_at,
            safe_until=math.inf if each.phase == "loading" else each.safe_until,
            pinned=state.is_pinned(each),
        )
        for each in state.versions.values()
        if each.phase in ("loading", "ready")
    }


def belongs_on_disk(state: State, world: World, version: Version) -> bool:
    """Returns whether a version that does not fit a primary device now could fit after an eviction."""
    short = world.short(version.key, fallback=False)
    if any(version.no_room.values()) or state.is_pinned(version):
        return False
    return any(could_fit(world.devices[name], version.key, uses(state, ())) for name in short)


def _loaded(state: DeviceState, uses: Mapping[str, Use]) -> dict[str, Assignment]:
    return {key: each for key, each in state.assignments.items() if each.phase == "ready" and key in uses}


def _spare_bytes(model: Assignment) -> int:
    return (model.max_batch - 1) * model.bytes_per_image


def _needed_bytes(state: DeviceState, model: Assignment) -> int:
    return max(state.free_bytes + (model.short_bytes or 0), model.least_bytes)


def could_fit(state: DeviceState, key: str, uses: Mapping[str, Use], replaces: str | None = None) -> bool:
    """Returns whether the other models could give up enough memory for this one. If not, none is disturbed."""
    others = {other: each for other, each in _loaded(state, uses).items() if other != key}
    staying = [each for other, each in others.items() if uses[other].pinned and other != replaces]
    if len(staying) == len(others) and not any(map(_spare_bytes, staying)):
        return False
    limit_bytes = state.status.memory.limit_bytes if state.status else math.inf
    return _needed_bytes(state, state.assignments[key]) + sum(each.least_bytes for each in staying) <= limit_bytes


def next_step(
    state: DeviceState, key: str, uses: Mapping[str, Use], now: float, replaces: str | None = None
) -> Resize | Evict | Wait | None:
    """Chooses the next step in making room for the model `key`, or None if no step could make enough.

    Batches are cut if that is enough. Otherwise the version that `key` replaces is evicted, or else the least recently
    used model. If that model is busy and has only just been loaded, the step is to wait.
    """
    if not could_fit(state, key, uses, replaces):
        return None
    others = {other: each for other, each in _loaded(state, uses).items() if other != key}
    movable = [other for other in others if not uses[other].pinned or other == replaces]
    short_bytes = max(1, _needed_bytes(state, state.assignments[key]) - state.free_bytes)
    if sum(map(_spare_bytes, others.values())) >= short_bytes or not movable:
        largest = max(others, key=lambda other: _spare_bytes(others[other]))
        size, fewer = others[largest].max_batch, math.ceil(short_bytes / others[largest].bytes_per_image)
        return Resize(largest, max(1, min(size // 2, size - fewer)))
    if replaces in movable:
        return Evict(replaces)
    victim = min(movable, key=lambda other: (uses[other].used_at, uses[other].safe_until))
    use = uses[victim]
    return Wait(use.safe_until - now) if use.used_at == BUSY and use.safe_until > now else Evict(victim)


def growth(state: DeviceState, uses: Mapping[str, Use]) -> Resize | None:
    """Returns a resize for the most recently used model whose batches were cut, if far larger ones now fit."""
    cramped = [
        key
        for key, each in _loaded(state, uses).items()
        if (each.cramped and each.can_grow(state.free_bytes)) or each.needs_sizing_again(state.free_bytes)
    ]
    if state.phase != "ready" or not cramped:
        return None
    key = max(cramped, key=lambda key: uses[key].used_at)
    return Resize(key, state.assignments[key].wanted_batch)
