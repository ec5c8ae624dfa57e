"""Carries out the commands of the models' `decide`, and reports what came of them as events. It decides nothing."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import assert_never

from tripod.errors import RequestError, UserError
from tripod.loop import BackgroundTasks
from tripod.models.repository import stamp_of
from tripod.supervisor.catalogue import Entry
from tripod.supervisor.devices.events import Log
from tripod.supervisor.devices.fleet import Fleet
from tripod.supervisor.devices.state import Deployment
from tripod.supervisor.models import events, views
from tripod.supervisor.models.decisions import decide
from tripod.supervisor.models.state import State, World
from tripod.supervisor.publisher import Publisher

log = logging.getLogger(__name__)

# Each is a process that may hold torch and a whole model.
_IMPORTS_AT_ONCE = 2

_generations = itertools.count()


class ModelRunner:
    """Holds the models' state. Every change goes through `send`, which then publishes the routes."""

    def __init__(self, state: State, fleet: Fleet, fronts: Publisher, tasks: BackgroundTasks) -> None:
        self.state, self._fleet, self._fronts, self._tasks = state, fleet, fronts, tasks
        self.started = self.draining = self._stopped = False
        self.skipped: Mapping[str, str] = {}
        self._inbox: deque[events.Event] = deque()
        self._replies: dict[events.Wanted | events.Change, asyncio.Future[events.Reply]] = {}
        self._importers = asyncio.Semaphore(_IMPORTS_AT_ONCE)

    @property
    def world(self) -> World:
        fleet = self._fleet
        return World(devices=fleet.states, choices=fleet.choices, now=time.monotonic(), started=self.started)

    def send(self, *news: events.Event) -> None:
        is_nested = bool(self._inbox)  # An event that a command causes waits until the rest have been carried out.
        self._inbox.extend(() if self._stopped else news)
        if is_nested:
            return
        before = self.state
        try:
            while self._inbox:
                self.state, commands = decide(self.state, self._inbox[0], self.world)
                for command in commands:
                    self._execute(command)
                self._inbox.popleft()
        finally:
            self._inbox.clear()
        if news == ("time_passed",) and self.state == before:
            return
        routes, workers = views.routes(self.state, self.world), frozenset(self._fleet.workers())
        self._fronts.publish(replace(routes, draining=self.draining, skipped=self.skipped, workers=workers))

    def ask(self, *requests: events.Wanted | events.Change) -> list[asyncio.Future[events.Reply]]:
        """Send requests, and return their future replies. The work goes on even if the callers stop waiting."""
        if self._stopped:
            raise RequestError("no_device", "the server is stopping; try again on another")
        replies = [asyncio.shield(self._replies.setdefault(each, asyncio.Future())) for each in requests]
        self.send(*dict.fromkeys(requests))
        return replies

    async def change(self, change: events.Change) -> events.Reply:
        """Make a change. If it fails, the old default is loaded again in case it was evicted for the attempt."""
        old = self.state.find(change.name)
        reply = await self.ask(change)[0]
        if reply.error and old and old.phase == "ready":
            await self.ask(events.Wanted(change.name, None, "load"))[0]
        return reply

    def stop(self) -> None:
        self._stopped = True
        for reply in self._replies.values():
            reply.cancel()

    def _execute(self, command: events.Command) -> None:
        match command:
            case Log(level, text):
                log.log(level, "%s", text)
            case events.TellDevice(device_id, event):
                self._fleet.send(device_id, event)
            case events.Reply(request):
                self._replies.pop(request).set_result(command)
            case events.Count(kind, entry):
                self._fronts.moves[kind, entry.name, entry.version] += 1
            case events.Import(version_id, entry, earlier):
                # The cache may have dropped an earlier import, and torch reads the source itself.
                if earlier and earlier.prepared.model.torch:
                    entry = replace(entry, stamp=stamp_of(path for path, _, _ in entry.stamp))
                if earlier and entry.stamp == earlier.entry.stamp and earlier.prepared.lease.renew():
                    self.send(events.Imported(version_id, earlier))
                else:
                    self._tasks.spawn(self._import(version_id, entry))
            case events.Survey():
                self._tasks.spawn(self._survey(command))
            case events.Drain():
                self._tasks.spawn(self._drain(command))
            case _:
                assert_never(command)

    async def deploy(self, entry: Entry) -> Deployment:
        """Import a version under a key that no other import in this process has. Raises `UserError`."""
        prepared = await entry.prepare(self._importers)
        for note in prepared.notes:
            log.warning("%s: %s", entry.title, note)
        return Deployment(key=f"{entry.name}#{next(_generations)}", entry=entry, prepared=prepared)

    async def _import(self, version_id: int, entry: Entry) -> None:
        try:
            self.send(events.Imported(version_id, await self.deploy(entry)))
        except UserError as error:
            self.send(events.Imported(version_id, str(error)))

    async def _survey(self, survey: events.Survey) -> None:
        await asyncio.sleep(survey.after_seconds)
        self.send(events.UseReported(survey.device_id, time.monotonic(), await self._fronts.used_at()))

    async def _drain(self, drain: events.Drain) -> None:
        await self._fronts.catch_up(drain.key)
        self.send(events.Drained(drain.version_id))
