"""A device's life, as a pure function from a state and an event to a state and commands."""

from dataclasses import replace
from logging import INFO, WARNING
from typing import assert_never

from tripod.supervisor.devices import events, loading
from tripod.supervisor.devices.events import Command, Event, Log
from tripod.supervisor.devices.state import DeviceState, FinishStep, LoadStep, UnloadStep
from tripod.worker.messages import BatchLimit, Loaded, Proven, Retuned, Status

Decision = tuple[DeviceState, list[Command]]

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 30
# After this many restarts in a row that do not reach ready, requests stop waiting. The restarts go on.
_ATTEMPTS = 3


def decide(state: DeviceState, event: Event) -> Decision:
    if state.phase == "unused":
        return state, []
    state, commands = _react(state, event)
    while state.worker is not None and state.step is None and state.agenda:
        step, state = state.agenda[0], replace(state, agenda=state.agenda[1:])
        state, more = _filled(state, step) if isinstance(step, FinishStep) else loading.begin(state, step)
        commands += more
    return state, commands


def _react(state: DeviceState, event: Event) -> Decision:
    match event:
        case events.Wanted():
            if state.device.problem:
                return replace(state, phase="unavailable", reason=state.device.problem), []
            return state, [events.Open(0)]
        case events.Started(assignments):
            state = replace(state, started=True, assignments={each.deployment.key: each for each in assignments})
            if state.phase == "unavailable" and not state.device.problem:  # It was listed as usable, and did not open.
                return _reopen(state)
            return (state if state.worker is None else loading.fill(state)), []
        case events.Assigned(assignment):  # A device that is down loads it when it comes back.
            key = assignment.deployment.key
            state = replace(state, assignments={**state.assignments, key: assignment})
            return _then(state, LoadStep(key, assignment.max_batch, trusted=True)), []
        case events.Resized(key, max_batch):
            if state.worker is None or key not in state.assignments or state.assignments[key].phase != "ready":
                return state, []
            model = state.assignments[key]
            is_outgrown = max_batch > model.max_batch and model.needs_sizing_again(state.free_bytes)
            memo = replace(model.memo, tuned_batch=None) if is_outgrown else model.memo
            state = _then(state.with_model(key, phase="loading", memo=memo), UnloadStep(key))
            return _then(state, LoadStep(key, max_batch, or_least=True, trusted=True)), []
        case events.Withdrawn(key):
            left = {other: each for other, each in state.assignments.items() if other != key}
            return _then(replace(state, assignments=left), UnloadStep(key)), []
        case events.Compared(key=key):
            state = state.with_model(key, reference=event.reference, fallback=event.fallback)
            if not event.left_out:
                return state, []
            phase, reason = event.left_out
            return _then(loading.without(state, key).with_model(key, phase=phase, reason=reason), UnloadStep(key)), []
        case events.Stopped(reason):
            return replace(_workerless(state), phase="unused", reason=reason, status=None), [events.Close()]
        case events.Opened(worker, pid):
            state = replace(state, worker=worker, pid=pid)
            return (loading.fill(state) if state.started else state), []
        case events.NotOpened(reason):
            return _not_ready(state, reason)
        case events.Lost():
            return _lost(state, event)
        case events.LoadDone():
            assert isinstance(state.step, LoadStep)
            return loading.concluded(state, event), _tuning_news(state, state.step.key, event.loaded)
        case Retuned(key, loaded):
            if key not in state.assignments or state.assignments[key].phase != "ready":
                return state, []
            return state.with_model(key, loaded=loaded), _tuning_news(state, key, loaded)
        case events.LoadRefused():
            return loading.concluded(state, event), []
        case events.UnloadDone():
            return replace(state, step=None), []
        case events.Tick():
            return state, _check(state)
        case Status():
            return replace(state, status=event), []
        case Proven():
            return replace(state, failures=0), []
        case BatchLimit():
            return _batch_limited(state, event)
        case _:
            assert_never(event)


def _then(state: DeviceState, step: LoadStep | UnloadStep) -> DeviceState:
    return state if state.worker is None else replace(state, agenda=(*state.agenda, step))


def _workerless(state: DeviceState) -> DeviceState:
    return replace(state, worker=None, pid=None, step=None, agenda=())


def _check(state: DeviceState) -> list[Command]:
    costs = {
        key: each.loaded.seconds_per_image
        for key, each in state.assignments.items()
        if each.phase == "ready" and each.loaded
    }
    if state.phase != "ready" or not costs:
        return []
    return [events.Check(min(costs, key=costs.__getitem__), state.batch_seconds)]


def _batch_limited(state: DeviceState, limit: BatchLimit) -> Decision:
    if (model := state.assignments.get(limit.key)) is None:
        return state, []
    device_id, size = state.device.id, limit.max_batch
    if size > model.max_batch:
        log = Log(INFO, f"{model.name} has batches of {size} again on {device_id}")
    else:
        log = Log(WARNING, f"{device_id} ran out of memory; max_batch of {model.name} is now {size}")
    return state.with_model(limit.key, max_batch=size), [log]


def _tuning_news(state: DeviceState, key: str, loaded: Loaded) -> list[Command]:
    """Returns log lines for what autotuning has found since the model was last reported on."""
    model = state.assignments.get(key)
    if model is None or model.loaded is None:
        return []
    before, where = model.loaded, f"{model.deployment.entry.title} on {state.device.id}"
    logs: list[Command] = [
        Log(WARNING if note in loaded.tuning.results.barred.values() else INFO, f"{where}: {note}")
        for note in loaded.tuning.notes
        if note not in before.notes
    ]
    return logs + [Log(INFO, f"{where} now runs on {loaded.engine}")] * (loaded.engine != before.engine)


def _filled(state: DeviceState, step: FinishStep) -> Decision:
    proven = [state.assignments[key] for key in step.proven if key in state.assignments]
    if proven and all(each.phase != "ready" for each in state.assignments.values()) and proven[0].phase == "failed":
        return _not_ready(state, proven[0].reason or "")
    text = f"{state.device.id} is ready{'' if state.phase == 'unavailable' else ' again'}"
    return replace(state, phase="ready", reason=None, attempts=0), [] if state.phase == "starting" else [
        Log(INFO, text)
    ]


def _lost(state: DeviceState, lost: events.Lost) -> Decision:
    was_loading = isinstance(state.step, LoadStep)
    logs: list[Command] = [Log(WARNING, f"{state.device.id}: {lost.reason}")] if lost.memo else []
    state = _workerless(loading.blamed(state, lost))
    if state.phase == "ready":
        reason = f"its worker was lost: {lost.reason}"
        logs.append(Log(WARNING, f"{state.device.id} is recovering, because {reason}"))
        state, commands = _reopen(replace(state, phase="recovering", reason=reason))
    elif state.phase == "starting" and (was_loading or state.attempts < _ATTEMPTS):
        # A model that kills its worker is soon left out, so the others need not wait.
        state = replace(state, restarts=state.restarts + 1, attempts=state.attempts + (not was_loading))
        commands = [events.Open(0)]
    else:
        state, commands = _not_ready(state, f"its worker was lost while loading: {lost.reason}")
    return state, logs + commands


def _not_ready(state: DeviceState, reason: str) -> Decision:
    """Handles a new worker that failed before it became ready."""
    device_id, is_news = state.device.id, reason != state.reason
    state = replace(_workerless(state), reason=reason, attempts=state.attempts + 1)
    if not state.started:
        return replace(state, phase="unavailable"), []
    logs: list[Command] = []
    if state.phase == "unavailable":  # It has never opened, and requests do not wait for it.
        logs += [Log(WARNING, f"{device_id} is unavailable: {reason}")] * is_news
    elif state.phase == "starting":
        state = replace(state, phase="failed")
    else:
        logs.append(Log(WARNING, f"{device_id} did not come back: {reason}"))
        state = replace(state, phase="failed") if state.attempts >= _ATTEMPTS else state
    state, commands = _reopen(state)
    return state, logs + commands


def _reopen(state: DeviceState) -> Decision:
    pause = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2 ** min(state.failures, 16))
    restarts = state.restarts + (state.phase != "unavailable")
    return replace(state, failures=state.failures + 1, restarts=restarts), [events.Open(pause)]
