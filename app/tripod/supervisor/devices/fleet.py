"""The states of all the devices that a server wants. Every change goes through `send`."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tripod.config import Settings
from tripod.errors import UserError
from tripod.supervisor import plan
from tripod.supervisor.devices import events
from tripod.supervisor.devices.decisions import decide
from tripod.supervisor.devices.runner import Runner
from tripod.supervisor.devices.state import DeviceState
from tripod.supervisor.inventory import Inventory, discover
from tripod.worker.client import WorkerClient
from tripod.worker.messages import Status
from tripod_backends import Device, Limits, Unavailable, select_device
from tripod_backends.toolkit import backend_names

log = logging.getLogger(__name__)

# Each listing starts a process.
_LONGEST_PAUSE_SECONDS = 60


class Fleet:
    """Owns each device's state and its runner. `changed` is called after every event that routes may follow."""

    def __init__(self, settings: Settings, changed: Callable[[], None]) -> None:
        self._settings, self._on_change = settings, changed
        self._runners: dict[str, Runner] = {}
        self._listing: asyncio.Task[None] | None = None
        self._change = asyncio.Event()
        self.inventory = Inventory(devices=(), absent={})
        self.choices: dict[plan.Selection, plan.Choice] = {}
        self.states: dict[str, DeviceState] = {}

    def send(self, device_id: str, event: events.Event) -> None:
        self.states[device_id], commands = decide(self.states[device_id], event)
        for command in commands:
            self._runners[device_id].execute(command)
        if not isinstance(event, events.Tick | Status):
            self._on_change()
        self._change.set()

    async def until(self, condition: Callable[[DeviceState], bool]) -> None:
        """Waits until the condition holds for every device."""
        while not all(map(condition, self.states.values())):
            self._change.clear()
            await self._change.wait()

    async def planned(self) -> list[Device]:
        """Returns the usable devices of the first plan, which is made before any device is open."""
        while not self.states:
            self._change.clear()
            await self._change.wait()
        return [state.device for state in self.states.values() if not state.device.problem]

    def workers(self) -> dict[int, WorkerClient]:
        return {
            state.worker: worker
            for device_id, state in self.states.items()
            if state.worker is not None and (worker := self._runners[device_id].worker)
        }

    async def open(self, selections: Collection[plan.Selection], *, list_all: bool) -> None:
        """Lists and opens the wanted devices. If a listed device fails to open, the plan is made again without it."""
        wanted = {backend for selection in selections for backend in selection.backends()}
        self.inventory = await discover(wanted)
        # The other backends are only listed, so neither their time nor a hung driver may hold up the start.
        others = set(backend_names()) - wanted
        self._listing = asyncio.create_task(self._list(others)) if list_all else None
        while True:
            try:
                self.choices = {selection: plan.choose(selection, self.inventory) for selection in selections}
                limits = plan.limits(self.choices.values(), self._settings.memory_limit, self.inventory)
            except UserError:
                self._listing = self._listing or asyncio.create_task(self._list(others))
                if self._listing.done():
                    raise
                await self._listing  # The error names the devices that there are.
                continue
            devices = {device.id: device for choice in self.choices.values() for device in choice.devices}
            fresh = [device for device in devices.values() if device.id not in self.states]
            for device in fresh:
                self._add(device, limits.get(device.id, Limits()))
            await self.until(lambda state: state.worker is not None or state.phase == "unavailable")
            failed = [each.id for each in fresh if not each.problem and self.states[each.id].phase == "unavailable"]
            for device_id in failed:
                self.inventory = self.inventory.with_problem(device_id, self.states[device_id].reason or "")
            if not failed:
                break
        for state in self.states.values():
            if state.phase == "unavailable":
                log.warning("%s is unavailable: %s", state.device.id, state.reason)

    def _add(self, device: Device, limits: Limits) -> None:
        state = DeviceState(device=device, limits=limits, batch_seconds=self._settings.batch_timeout)
        self.states[device.id], self._runners[device.id] = state, Runner(state, partial(self.send, device.id))
        self.send(device.id, events.Wanted())

    async def _list(self, backends: Collection[str]) -> None:
        others = await discover(backends, idly=True)
        self.inventory |= others

    async def find_missing(self) -> None:
        """List the devices again, with growing pauses, for as long as a wanted one is absent or unusable."""
        for attempt in itertools.count(1):
            missing = [each.device for each in self.states.values() if each.device.problem and each.phase != "unused"]
            if not missing:
                return
            await asyncio.sleep(min(2**attempt, _LONGEST_PAUSE_SECONDS))
            found = await discover({device.backend for device in missing}, idly=True)
            for old in missing:
                with suppress(Unavailable, UserError):
                    if (new := select_device(old.id, found.devices)).id == old.id or new.id not in self.states:
                        self._take_over(old, new)

    def _take_over(self, old: Device, new: Device) -> None:
        """Give a missing device's models to the one that has appeared. Its id may be fuller: `cuda:0` for `cuda`."""
        others = tuple(device for device in self.inventory.devices if device.id != new.id)
        inventory = replace(self.inventory, devices=(*others, new))
        choices = {selection: choice.with_device(old.id, new) for selection, choice in self.choices.items()}
        limits = plan.limits(choices.values(), self._settings.memory_limit, inventory)[new.id]
        self.inventory, self.choices, before = inventory, choices, self.states.pop(old.id)
        state = self.states[new.id] = replace(before, device=new, limits=limits)
        self._runners[new.id] = Runner(state, partial(self.send, new.id))
        models = []
        for each in state.assignments.values():
            size = each.deployment.entry.batch_size(plan.usual_batch(new))
            models.append(replace(each, max_batch=size, wanted_batch=size))
        self.send(new.id, events.Started(models))

    async def close(self, device_ids: Collection[str], reason: str) -> None:
        for device_id in device_ids:
            self.send(device_id, events.Stopped(reason))
        for device_id in device_ids:
            await self._runners[device_id].closed()

    async def stop(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])
        await self.close(self.states, "the server is stopping")
