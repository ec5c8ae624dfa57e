"""The order in which a device's models are loaded, within one memory budget. Pure decisions."""

from dataclasses import replace

from tripod.supervisor.devices import events
from tripod.supervisor.devices.comparison import disagreement
from tripod.supervisor.devices.state import (
    Assignment,
    DeviceState,
    FinishStep,
    GrowStep,
    LoadStep,
    ReviewStep,
    Step,
    UnloadStep,
)
from tripod.worker.messages import LoadRequest

_FIRST_LOAD_SECONDS = 1800
_LEAST_RELOAD_SECONDS = 60
# No model is blamed at once, since someone else may have ended the worker; still less one that has worked here.
_CRASHES = 3
_FIRST_LOAD_CRASHES = 2


def fill(state: DeviceState) -> DeviceState:
    """Plans the loads for a new worker. What once worked and failed later is tried again, unless it killed workers."""
    proven = {key: each for key, each in state.assignments.items() if each.loaded and each.phase != "unused"}
    for key, each in proven.items():
        if each.crashes < _CRASHES or all(other.crashes >= _CRASHES for other in proven.values()):
            state = state.with_model(key, phase="loading")
    loads = tuple(
        LoadStep(key, each.loaded.max_batch if each.loaded else each.max_batch)
        for key, each in state.assignments.items()
        if each.phase == "loading"
    )
    return replace(state, agenda=(*loads, ReviewStep(loads), FinishStep(tuple(proven))), short_of_memory=False)


def without(state: DeviceState, key: str) -> DeviceState:
    """Drops the planned loads of one model."""
    agenda = tuple(step for step in state.agenda if not (isinstance(step, LoadStep | GrowStep) and step.key == key))
    return replace(state, agenda=agenda)


def begin(
    state: DeviceState, step: LoadStep | UnloadStep | GrowStep | ReviewStep
) -> tuple[DeviceState, list[events.Command]]:
    if isinstance(step, ReviewStep):
        return _first(state, *_over_again(state, step)), []
    if isinstance(step, UnloadStep):
        return replace(state, step=step), [events.Unload(step.key, _LEAST_RELOAD_SECONDS + state.batch_seconds)]
    if (model := state.assignments.get(step.key)) is None or model.phase == "unused":
        return state, []
    if isinstance(step, GrowStep):
        again = UnloadStep(step.key), LoadStep(step.key, step.max_batch, or_least=True)
        return (_first(state, *again) if model.phase == "ready" else state), []
    seconds = max(_LEAST_RELOAD_SECONDS, 5 * model.load_seconds) if model.loaded else _FIRST_LOAD_SECONDS
    return replace(state, step=step), [events.Load(step.key, _load_request(state, model, step), seconds)]


def _first(state: DeviceState, *steps: Step) -> DeviceState:
    return replace(state, agenda=(*steps, *state.agenda))


def _over_again(state: DeviceState, review: ReviewStep) -> list[Step]:
    """If memory proved short, returns steps that reload every model at batch size 1 before any batch grows."""
    if not state.short_of_memory or len(review.loads) < 2:
        return []
    return [
        *(UnloadStep(load.key) for load in review.loads),
        *(LoadStep(load.key, 1) for load in review.loads),
        *(GrowStep(load.key, load.max_batch) for load in review.loads if load.max_batch > 1),
    ]


def _load_request(state: DeviceState, model: Assignment, step: LoadStep) -> LoadRequest:
    entry, prepared, max_batch = model.deployment.entry, model.deployment.prepared, step.max_batch
    memo = model.memo if step.trusted else replace(model.memo, measured_memory=None)
    return LoadRequest(
        model=replace(prepared.model, max_batch=max_batch, precision=entry.precision, memo=memo),
        activation=prepared.activation,
        label_offset=prepared.label_offset,
        longest_seconds=state.batch_seconds / 3,
        fp32_if_lacking=model.fallback,
        device_framing=None if entry.decode == "cpu" else prepared.framing,
        decode=entry.decode,
        # A command may end soon, and a model that is loaded later or only stands by may never have much work.
        autotune="at_once" if entry.is_served and not step.trusted and not model.fallback else "when_busy",
        after_loss=not step.trusted and (state.phase != "starting" or model.crashes > 0),
        tuning=model.loaded.tuning if model.loaded else None,
        scores=prepared.metadata.outputs,
        features=prepared.metadata.feature_count,
        embedding=prepared.embedding,
        known=model.known if step.trusted else None,
    )


def concluded(state: DeviceState, result: events.LoadDone | events.LoadRefused) -> DeviceState:
    step, state = state.step, replace(state, step=None)
    assert isinstance(step, LoadStep)
    if (model := state.assignments.get(step.key)) is None or model.phase == "unused":
        return state
    if isinstance(result, events.LoadRefused):
        if result.short_bytes is not None and step.or_least:
            return _first(state.with_model(step.key, phase="loading"), replace(step, max_batch=1, or_least=False))
        state = state.with_model(step.key, phase="failed", reason=result.reason, short_bytes=result.short_bytes)
        return state if result.short_bytes is None else replace(state, short_of_memory=True)
    loaded = result.loaded
    if problem := disagreement(model.name, state.device.id, loaded, model.reference):
        return _first(state.with_model(step.key, phase="failed", reason=problem), UnloadStep(step.key))
    now = replace(model, loaded=loaded, max_batch=loaded.max_batch)
    could_not_grow = step.trusted and model.loaded and loaded.max_batch <= model.loaded.max_batch < step.max_batch
    is_tight = step.max_batch < model.wanted_batch or not now.can_grow(state.free_bytes)
    return state.with_model(
        step.key,
        cramped=loaded.max_batch < model.wanted_batch and is_tight and not could_not_grow,
        known=model.known if model.known and model.known.max_batch > loaded.max_batch else loaded,
        sized_in_bytes=model.sized_in_bytes if model.memo.tuned_batch else state.free_bytes + loaded.size_bytes,
        short_bytes=None,
        phase="ready",
        reason=None,
        crashes=0,
        loaded=loaded,
        max_batch=loaded.max_batch,
        memo=loaded.memo,
        load_seconds=max(model.load_seconds, result.seconds),
    )


def blamed(state: DeviceState, lost: events.Lost) -> DeviceState:
    """Counts the loss of a worker against the model that was being loaded, if any."""
    step = state.step
    if not isinstance(step, LoadStep) or (model := state.assignments.get(step.key)) is None or model.phase == "unused":
        return state
    if lost.memo and lost.memo != model.memo:  # With nothing new, the next load would fail in the same way.
        return state.with_model(step.key, memo=lost.memo)
    state = state.with_model(step.key, crashes=model.crashes + 1)
    if model.crashes + 1 < (_CRASHES if model.loaded else _FIRST_LOAD_CRASHES):
        return state
    reason = f"{model.name} stopped its worker while loading ({lost.reason}); export it again, or use another device"
    return state.with_model(step.key, phase="failed", reason=reason)
