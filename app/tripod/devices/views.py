"""From the supervisor's own state to the frozen routes that the fronts read."""

from tripod.devices.fleet import Fleet
from tripod.devices.registry import Model, Registry, Version
from tripod.devices.routes import ModelRoute, Routes, ServedModel, State, VersionRoute, placement
from tripod.devices.state import Deployment


def served(fleet: Fleet, deployment: Deployment) -> ServedModel:
    key, entry = deployment.key, deployment.entry
    states = [fleet.states[device.id] for device in fleet.choices[entry.selection].devices]
    placements = tuple(placement(state, key) for state in states if key in state.assignments)
    return ServedModel(key=key, name=entry.name, entry=entry, prepared=deployment.prepared, placements=placements)


def routes(fleet: Fleet, registry: Registry, *, started: bool, draining: bool) -> Routes:
    # Fronts are sent each loaded model's labels with every change, so they hear nothing of the loads at the start.
    shown = [*(each.deployment for each in registry.placed()), *registry.retiring] if started else []
    by_key = {each.key: served(fleet, each) for each in shown if each}

    def route(version: Version) -> VersionRoute:
        key = version.key if version.placed and started else None
        state, reason, on_primary = _state(fleet, version, by_key[key] if key else None, started=started)
        return VersionRoute(
            name=version.entry.name,
            version=version.entry.version,
            key=key,
            state=state,
            reason=reason,
            failure=version.failure or (reason if state == "failed" else None),
            on_primary=on_primary,
        )

    def model_route(model: Model) -> ModelRoute:
        versions = {number: route(model.versions[number]) for number in sorted(model.versions, key=int)}
        default = model.default.entry
        return ModelRoute(default=versions[default.version], versions=versions, numbered=default.numbered)

    return Routes(
        started=started,
        draining=draining,
        models={name: model_route(model) for name, model in registry.models.items()},
        by_key=by_key,
        skipped=registry.skipped,
        workers=frozenset(fleet.workers()),
    )


def _state(
    fleet: Fleet, version: Version, model: ServedModel | None, *, started: bool
) -> tuple[State, str | None, bool]:
    """With the reason why it is not ready, and whether a primary device would take a request."""
    if version.broken:
        return "failed", version.failure, False
    if not started:
        return "loading", "the server is starting", False
    if model:
        coming = [p for p in model.placements if p.device_phase == "ready" and p.phase in ("ready", "loading")]
        on_primary = any(not each.fallback for each in coming)
        if coming:
            return ("ready", None, on_primary) if model.ready else ("loading", "it is being loaded", on_primary)
        return "failed" if model.has_failed else "unavailable", model.failure, False
    choice = fleet.choice(version.entry.selection)
    states = [fleet.states[device.id] for device in choice.devices]
    if not any(state.phase == "ready" for state in states):
        return "unavailable", "; ".join(f"{each.device.id}: {each.reason or each.phase}" for each in states), False
    on_primary = any(state.phase == "ready" for state in states[: len(choice.primary)])
    if version.loads:
        return "loading", "it is being loaded", on_primary
    return "on_disk", "it is not in memory; a request loads it", on_primary
