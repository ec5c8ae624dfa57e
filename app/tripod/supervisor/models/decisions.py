"""The models' lives, as a pure function from a state and an event to a state and commands.

An event only records what has happened. Then every version (`lifecycle`), change of default (`changes`), waiting caller
and device queue (`moves`) advances as far as it can. `eviction` chooses which model gives way on a full device.
"""

from typing import assert_never

from tripod.supervisor.models import changes, events, eviction, moves
from tripod.supervisor.models.lifecycle import Draft
from tripod.supervisor.models.state import Progress, State, Version, World


def decide(state: State, event: events.Event, world: World) -> tuple[State, list[events.Command]]:
    draft, before = Draft(state, world), None
    _react(draft, event)
    while draft.state != before:
        before = draft.state
        for version in [each for each in draft.state.versions.values() if each.phase in ("loading", "unloading")]:
            draft.advance(version)
        changes.advance(draft)
        draft.retire_unlisted()
        for waiter in draft.state.waiters:
            if awaited := _awaited(draft.state, waiter):
                _set_going(draft, waiter, awaited)
        for device_id in draft.state.queues:
            moves.advance(draft, device_id)
    draft.reply([each for each in draft.state.waiters if not _awaited(draft.state, each)])
    return draft.state, draft.commands


def _react(draft: Draft, event: events.Event) -> None:
    state, world = draft.state, draft.world
    match event:
        case events.Wanted():
            draft.update(waiters=tuple(dict.fromkeys((*state.waiters, event))))
        case events.Change():
            draft.update(changes={**state.changes, event: Progress()})
        case events.Started(version_ids):
            draft.load_first([state.versions[each] for each in version_ids])
        case events.Imported(version_id, result):
            draft.finish_import(state.versions[version_id], result)
        case events.Drained(version_id):
            draft.unload(state.versions[version_id])
        case events.UseReported(device_id, asked_at, used_at):
            # The report says nothing of a version that was loaded after the fronts were asked.
            ready = [each for each in state.versions.values() if each.phase == "ready"]
            busy = {each.id for each in ready if each.used_at > asked_at or used_at.get(each.key) == eviction.BUSY}
            draft.update(surveys=state.surveys - {device_id})
            draft.note_use(used_at, world.now - asked_at)
            if device_id is None:
                moves.tidy(draft, busy)
            elif device_id in state.queues:
                moves.advance(draft, device_id, busy)
        case "time_passed":
            for version in state.versions.values():  # A new worker may have less room than the last.
                if version.phase == "ready" and eviction.belongs_on_disk(state, world, version):
                    draft.drain(version)
            uses = eviction.uses(state, ())
            if state.idle_seconds or any(eviction.growth(device, uses) for device in world.devices.values()):
                moves.survey(draft, None)
        case "devices_changed":
            pass
        case _:
            assert_never(event)


def _awaited(state: State, waiter: events.Wanted) -> Version | None:
    """Returns the version that a caller still waits for, or None if the routes now hold the caller's answer."""
    version = state.find(waiter.name, waiter.number)
    if version is None or version.is_routed or version.is_broken or (waiter.need == "import" and version.deployment):
        return None
    return version


def _set_going(draft: Draft, waiter: events.Wanted, version: Version) -> None:
    if version.phase != "on_disk":
        return
    # A version that has given its memory to its replacement is not loaded again while the replacement is tried.
    candidates = (draft.state.versions[each] for each in draft.state.candidates())
    is_being_replaced = any(each.entry.name == waiter.name and each.phase == "loading" for each in candidates)
    if waiter.need != "import" and (troubles := draft.world.troubles(version.entry, "ready", "recovering")):
        draft.reply([waiter], f"no device can run {waiter.name} now ({troubles}); see /health")
    elif waiter.need == "import" or not is_being_replaced:
        draft.start_import(version)
