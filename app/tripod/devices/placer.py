"""Moves models into and out of the devices' memory, one move at a time."""

import asyncio
import logging
import time

from tripod.devices import events, plan, room, views
from tripod.devices.comparison import compare
from tripod.devices.fleet import Fleet
from tripod.devices.publisher import Publisher
from tripod.devices.registry import Registry, Version
from tripod.devices.routes import Placement, ServedModel
from tripod.devices.state import Assignment

log = logging.getLogger(__name__)

# Batches grow back only once no model has needed room for this long.
_CALM_SECONDS = 3


class Placer:
    """Whoever calls one of its coroutines holds `turn`, which goes to those who wait in order."""

    def __init__(self, fleet: Fleet, registry: Registry, publisher: Publisher) -> None:
        self._fleet, self._registry, self._publisher = fleet, registry, publisher
        self._pressed_at = -float("inf")
        self.turn = asyncio.Lock()

    def view(self, version: Version) -> ServedModel:
        assert version.deployment is not None
        return views.served(self._fleet, version.deployment)

    def assignments(self, version: Version) -> dict[str, Assignment]:
        """By device, the primary ones first."""
        deployment, entry = version.deployment, version.entry
        assert deployment is not None
        choice, found = self._fleet.choice(entry.selection), {}
        for device in choice.devices:
            size, earlier = entry.batch_size(plan.usual_batch(device)), version.learnt.get(device.id)
            found[device.id] = Assignment(
                deployment=deployment,
                fallback=device in choice.fallback,
                max_batch=size,
                wanted_batch=size,
                memo=earlier.memo if earlier else deployment.prepared.model.memo,
                known=earlier.known if earlier else None,
            )
        return found

    async def place(self, version: Version, *, evict: bool = True, replaces: Version | None = None) -> ServedModel:
        """Tries it on its devices, making room where it must. Follow with `offer` or `withdraw`."""
        key, fleet, assignments = version.key, self._fleet, self.assignments(version)
        started = time.monotonic()
        for device_id, assignment in assignments.items():
            fleet.send(device_id, events.Assigned(assignment))
        await self._settled(key)
        for device_id, assignment in assignments.items():
            while fleet.states[device_id].assignments[key].short_bytes is not None:
                is_spare = assignment.fallback and self.view(version).on_primary
                if is_spare or not await self._make_room(device_id, version, replaces, evict=evict):
                    break
                started = time.monotonic()
                fleet.send(device_id, events.Assigned(assignment))
                await self._settled(key)
        version.denied_room = evict and self._is_short(version)
        version.load_seconds = time.monotonic() - started
        return await self.compare(version)

    async def compare(self, version: Version) -> ServedModel:
        """Once each of its devices has tried to load it."""
        key, fleet = version.key, self._fleet
        await self._settled(key)
        assignments = {name: state.assignments[key] for name, state in fleet.states.items() if key in state.assignments}
        for device_id, verdict in compare(assignments, auto=fleet.choices[version.entry.selection].auto).items():
            fleet.send(device_id, verdict)
        await self._settled(key)
        model = self.view(version)
        for each in model.placements:
            _log_placement(model, each, is_news=not version.learnt)
        return model

    def offer(self, version: Version) -> None:
        """The next routes hold it."""
        version.placed, version.placed_at = True, time.monotonic()
        if (model := self.view(version)).has_failed:
            self._registry.fail(version, model.failure)
        else:
            self._publisher.moves["load", version.entry.name, version.entry.version] += 1

    async def retire(self, *versions: Version) -> None:
        """Takes those that are placed out of the routes, and out of memory once their requests are answered."""
        leaving = [(each, each.deployment) for each in dict.fromkeys(versions) if each.placed and each.deployment]
        for version, deployment in leaving:
            version.placed = False
            self._registry.retiring.append(deployment)
        await self._publisher.announce()
        for version, deployment in leaving:
            await self._publisher.announce(deployment.key)
            self._registry.retiring.remove(deployment)
            await self.withdraw(version)

    async def withdraw(self, version: Version) -> None:
        key = version.key
        for device_id, state in self._fleet.states.items():
            if assignment := state.assignments.get(key):
                if assignment.known:
                    version.learnt[device_id] = assignment
                self._fleet.send(device_id, events.Withdrawn(key))
        await self._settled(key)

    def waits_for_room(self, version: Version) -> bool:
        """Whether it belongs on disk: a primary device had no memory for it, and could find some."""
        if version.denied_room or self._registry.is_pinned(version):
            return False
        uses = self._uses({})
        return any(
            not each.fallback and each.short_bytes is not None and room.could_fit(state, version.key, uses)
            for state in self._fleet.states.values()
            if (each := state.assignments.get(version.key))
        )

    async def tidy(self, idle_seconds: float | None) -> None:
        """Unloads what is idle or found no room in a new worker, and lets one model's batches grow back."""
        states = self._fleet.states
        if short := [each for each in self._registry.placed() if self._is_short(each) and self.waits_for_room(each)]:
            await self.retire(*short)
        if not idle_seconds and not any(a.cramped for state in states.values() for a in state.assignments.values()):
            return
        uses = self._uses(await self._publisher.used_at())
        for version in self._registry.placed() if idle_seconds else ():
            use = uses[version.key]
            if not use.pinned and not version.broken and time.monotonic() - use.used_at > (idle_seconds or 0):
                await self._evict(version, f"it has had no request for {idle_seconds:g} s")
        for device_id, state in states.items():
            if time.monotonic() - self._pressed_at > _CALM_SECONDS and (step := room.growth(state, uses)):
                await self._resize(device_id, step)

    def _is_short(self, version: Version) -> bool:
        found = (state.assignments.get(version.key) for state in self._fleet.states.values())
        return any(each and each.short_bytes is not None for each in found)

    def _uses(self, used_at: dict[str, float]) -> dict[str, room.Use]:
        return {
            each.key: room.Use(
                used_at=max(used_at.get(each.key, 0), each.placed_at),
                safe_until=each.placed_at + each.load_seconds,
                pinned=self._registry.is_pinned(each),
            )
            for each in self._registry.placed()
        }

    async def _make_room(self, device_id: str, version: Version, replaces: Version | None, *, evict: bool) -> bool:
        old = replaces.key if replaces and replaces.placed else None
        while True:
            uses = self._uses(await self._publisher.used_at())
            self._pressed_at = time.monotonic()
            match room.next_step(self._fleet.states[device_id], version.key, uses, self._pressed_at, old):
                case room.Resize() as step:
                    await self._resize(device_id, step)
                    return True
                case room.Evict(key) if evict:
                    for victim in [each for each in self._registry.placed() if each.key == key]:
                        await self._evict(victim, f"{version.entry.title} needs its memory on {device_id}")
                    return True
                case room.Wait(seconds) if evict:
                    await asyncio.sleep(min(seconds, 0.05))  # One may fall idle sooner.
                case _:
                    return False

    async def _resize(self, device_id: str, step: room.Resize) -> None:
        before = self._fleet.states[device_id].assignments[step.key]
        self._fleet.send(device_id, events.Resized(step.key, step.max_batch))
        await self._settled(step.key)
        after = self._fleet.states[device_id].assignments[step.key]
        title, sizes = before.deployment.entry.title, (after.max_batch, before.max_batch)
        log.info("%s has batches of up to %d on %s, not %d, to share its memory", title, sizes[0], device_id, sizes[1])

    async def _evict(self, version: Version, reason: str) -> None:
        log.info("Unloading %s, because %s; a request loads it again", version.entry.title, reason)
        self._publisher.moves["eviction", version.entry.name, version.entry.version] += 1
        await self.retire(version)

    async def _settled(self, key: str) -> None:
        await self._fleet.until(lambda state: not state.is_working_on(key))


def _log_placement(model: ServedModel, each: Placement, *, is_news: bool) -> None:
    device, name, loaded = each.device, model.entry.title, each.loaded
    if each.phase == "ready" and loaded:
        role = "stands by on" if each.fallback and model.on_primary else "runs on"
        how = f"{loaded.engine}, {loaded.precision}, batches of up to {each.max_batch}"
        log.info("%s %s %s (%s): %s%s", name, role, device.id, device.name, how, ", as fallback" * each.fallback)
        for note in loaded.notes if is_news else ():
            log.info("%s on %s: %s", name, device.id, note)
    elif each.reason and model.ready:  # Otherwise the reasons are in the error that follows.
        log.warning("%s is not on %s", name, each.trouble)
