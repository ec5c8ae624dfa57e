"""Turns the models' state into the frozen routes that the fronts read."""

from tripod.supervisor.models.state import Model, State, Version, World
from tripod.supervisor.routes import ModelRoute, Routes, ServedModel, VersionRoute
from tripod.supervisor.routes import State as ShownState


def routes(state: State, world: World) -> Routes:
    # Fronts are sent each loaded model's labels with every change, so they hear nothing of the loads at the start.
    shown = [each for each in state.versions.values() if world.started and (each.is_routed or each.phase == "draining")]
    by_key, needs = {each.key: world.served(each) for each in shown}, state.needs()

    def route(version: Version) -> VersionRoute:
        key = version.key if version.is_routed and world.started else None
        is_coming = version.phase == "loading" or needs.get(version.id, "import") != "import"
        shown, reason, on_primary = _shown(world, version, by_key[key] if key else None, is_coming=is_coming)
        return VersionRoute(
            name=version.entry.name,
            version=version.entry.version,
            key=key,
            state=shown,
            reason=reason,
            failure=version.failure or (reason if shown == "failed" else None),
            on_primary=on_primary,
        )

    def model_route(model: Model) -> ModelRoute:
        versions = {number: route(state.versions[model.versions[number]]) for number in sorted(model.versions, key=int)}
        numbered = state.versions[model.versions[model.default]].entry.numbered
        return ModelRoute(default=versions[model.default], versions=versions, numbered=numbered)

    models = {name: model_route(model) for name, model in state.models.items()}
    return Routes(started=world.started, models=models, by_key=by_key)


def _shown(
    world: World, version: Version, model: ServedModel | None, *, is_coming: bool
) -> tuple[ShownState, str | None, bool]:
    """Returns the state that users see, why it is not ready, and whether a primary device would take a request."""
    if version.is_broken:
        return "failed", version.failure, False
    if not world.started:
        return "loading", "the server is starting", False
    if model:
        coming = [p for p in model.placements if p.device_phase == "ready" and p.phase in ("ready", "loading")]
        on_primary = any(not each.fallback for each in coming)
        if coming:
            return ("ready", None, on_primary) if model.ready else ("loading", "it is being loaded", on_primary)
        return "failed" if model.has_failed else "unavailable", model.failure, False
    if troubles := world.troubles(version.entry, "ready"):
        return "unavailable", troubles, False
    on_primary = any(world.devices[device.id].phase == "ready" for device in world.choice(version.entry).primary)
    if is_coming:
        return "loading", "it is being loaded", on_primary
    return "on_disk", "it is not in memory; a request loads it", on_primary
