"""Each device's queue of loads, and the evictions that free memory for them. No queue waits for another device's."""

from collections.abc import Collection
from logging import INFO

from tripod.supervisor.devices import events as device_events
from tripod.supervisor.models import events, eviction
from tripod.supervisor.models.lifecycle import Draft
from tripod.supervisor.models.state import Move, Version

# While every model is busy, the fronts are asked again this often, since one may fall idle.
_SURVEY_SECONDS = 0.05
# Batches grow back only once no model has needed room for this long.
_CALM_SECONDS = 3


def advance(draft: Draft, device_id: str, busy: Collection[int] | None = None) -> None:
    """Take the next step of a device's first move. Nothing is evicted without `busy`, fresh from the fronts."""
    state, device = draft.state, draft.world.devices[device_id]
    move, *later = state.queues[device_id]
    version, moves = state.versions[move.version_id], [move]
    own, draining = device.assignments.get(version.key), (v for v in state.versions.values() if v.phase == "draining")
    # A new worker may load a version that has queued a second time. It leaves, or it could never be evicted.
    waiting = (state.versions[each.version_id] for each in later)
    loaded = {each.id for each in waiting if each.key in device.assignments and draft.world.served(each).ready}
    later = [each for each in later if each.version_id not in loaded]
    if device.is_working_on(version.key):
        pass
    elif own and (own.short_bytes is None or (own.fallback and _may_run_on_a_primary(draft, version))):
        moves = []
    elif own and (device.step or device.phase == "recovering" or any(v.key in device.assignments for v in draining)):
        moves = [Move(version.id)]  # Memory is changing hands, so the load is tried again when that is over.
    elif move.is_due:
        draft.tell(device_id, device_events.Assigned(draft.assignments(version)[device_id]))
        moves = [Move(version.id, is_due=False)]
    elif not _make_room(draft, device_id, version, busy):
        moves = []
    queues = {**draft.state.queues, device_id: (*moves, *later)}
    draft.update(queues={name: queue for name, queue in queues.items() if queue})


def _may_run_on_a_primary(draft: Draft, version: Version) -> bool:
    """Returns whether a version may yet run on a primary device. If so, no fallback evicts a model for it."""
    for device_id in (device.id for device in draft.world.choice(version.entry).primary):
        is_queued = any(move.version_id == version.id for move in draft.state.queues.get(device_id, ()))
        if is_queued or draft.world.devices[device_id].is_working_on(version.key):
            return True
    return draft.world.served(version).on_primary


def _make_room(draft: Draft, device_id: str, version: Version, busy: Collection[int] | None) -> bool:
    """Begin to free memory for a version that did not fit. Returns False if nothing can be done."""
    state, now, device = draft.state, draft.world.now, draft.world.devices[device_id]
    old = state.find(version.entry.name) if version.id in state.candidates() else None
    replaces = old.key if old and old.phase == "ready" else None
    may_evict, uses = state.needs().get(version.id) == "load", eviction.uses(state, busy or ())
    draft.update(short_of_memory_at=now)
    step = eviction.next_step(device, version.key, uses, now, replaces) if device.phase == "ready" else None
    victims = [v for v in state.versions.values() if v.phase == "ready" and step == eviction.Evict(v.key)]
    if isinstance(step, eviction.Resize):
        _resize(draft, device_id, step)
    elif step is None or not may_evict:
        draft.note_no_room(version, device_id, could_evict=may_evict)
        return False
    elif victims and busy is not None:
        draft.evict(victims[0], f"{version.entry.title} needs its memory on {device_id}")
    else:
        pause_seconds = min(step.seconds, _SURVEY_SECONDS) if isinstance(step, eviction.Wait) else _SURVEY_SECONDS
        survey(draft, device_id, 0 if busy is None else pause_seconds)
    return True


def survey(draft: Draft, device_id: str | None, after_seconds: float = 0) -> None:
    if device_id not in draft.state.surveys:
        draft.update(surveys=draft.state.surveys | {device_id})
        draft.commands.append(events.Survey(device_id, after_seconds))


def tidy(draft: Draft, busy: Collection[int]) -> None:
    """Unload the models that are idle, and let one model's batches grow back on each quiet device."""
    idle_seconds, now = draft.state.idle_seconds, draft.world.now
    for version in [each for each in draft.state.versions.values() if each.phase == "ready" and each.id not in busy]:
        if idle_seconds and now - version.used_at > idle_seconds and not draft.state.is_pinned(version):
            draft.evict(version, f"it has had no request for {idle_seconds:g} s")
    uses, is_calm = eviction.uses(draft.state, busy), now - draft.state.short_of_memory_at > _CALM_SECONDS
    for device_id, device in draft.world.devices.items():
        if is_calm and not (device.step or device_id in draft.state.queues) and (step := eviction.growth(device, uses)):
            _resize(draft, device_id, step)


def _resize(draft: Draft, device_id: str, step: eviction.Resize) -> None:
    model = draft.world.devices[device_id].assignments[step.key]
    sizes = f"batches of up to {step.max_batch}, not {model.max_batch}"
    draft.log(INFO, f"Loading {model.deployment.entry.title} again on {device_id} for {sizes}, to share its memory")
    draft.tell(device_id, device_events.Resized(step.key, step.max_batch))
