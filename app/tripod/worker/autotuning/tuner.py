"""The thread in a worker that tries each model's other variants, one trial at a time."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tripod.worker.autotuning import plan, results
from tripod.worker.batcher import Batcher, Resident
from tripod.worker.checks import load_checked
from tripod.worker.messages import Loaded, LoadRequest, Tuning
from tripod_backends import Adapter, BackendError, DeviceLost, Session
from tripod_backends.toolkit import brief

# About what trying an engine costs. A job that is shorter than this would never earn that back.
_BUSY_SECONDS = 15
# Loads come in runs, and each would interrupt a trial.
_CALM_SECONDS = 0.5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 30, 3600


@dataclass(slots=True)
class _Schedule:
    """When one model may next have a trial."""

    path: Path
    retry_at: float = 0
    retry_seconds: float = _FIRST_RETRY_SECONDS


class Autotuner:
    """Loads a worker's models, and schedules their trials.

    Loads and unloads go first: each interrupts the running trial, which gives its memory back.
    """

    def __init__(self, adapter: Adapter, batcher: Batcher) -> None:
        self._adapter, self._batcher = adapter, batcher
        self._schedules: dict[str, _Schedule] = {}
        self._stop = threading.Event()
        self._trying = threading.Lock()
        self._calm_at = 0.0
        self._thread: threading.Thread | None = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._stop.set()
        with self._trying:
            try:
                yield
            finally:
                self._calm_at = time.monotonic() + _CALM_SECONDS
                self._stop.clear()

    def load(self, key: str, load_request: LoadRequest) -> tuple[Session, Loaded]:
        """Load a model on the variant that it should start on, and schedule its trials. Call it while paused."""
        if load_request.autotune == "off" or not self._adapter.has_variants(load_request.model):
            return load_checked(self._adapter, load_request)
        path = results.path_for(load_request.model, self._adapter.device)
        tuning = plan.resumed(load_request, stored := results.read(path))
        session, loaded, tuning = self._start(load_request, tuning)
        if tuning.results != stored and (problem := results.write(path, tuning.results)):
            tuning = replace(tuning, remarks={**tuning.remarks, "cache": problem})
        self._schedules[key] = _Schedule(path)
        if load_request.autotune != "manual" and not self._thread:
            self._thread = threading.Thread(target=self._run, name="autotuner", daemon=True)
            self._thread.start()
        return session, loaded.tuned(tuning)

    def _start(self, load_request: LoadRequest, tuning: Tuning) -> tuple[Session, Loaded, Tuning]:
        if name := plan.starting_variant(load_request, tuning):
            try:
                session, loaded = load_checked(
                    self._adapter, replace(load_request, model=replace(load_request.model, variant=name))
                )
                return session, loaded, replace(tuning, moved_to=name if tuning.results.winner_builds_slowly else None)
            except DeviceLost:
                raise
            except BackendError as error:
                tuning = plan.leave_out(tuning, name, brief(error))
        return *load_checked(self._adapter, load_request), tuning

    def forget(self, key: str) -> None:
        self._schedules.pop(key, None)

    def settle(self, key: str) -> Loaded:
        """Run all of a model's trials now, for commands that measure what a server would end up running."""
        with self._trying:
            while key in self._schedules and not self._stop.is_set() and self._try_next(key):
                pass
            return self._batcher.residents[key].loaded

    def _run(self) -> None:
        while True:
            time.sleep(_CALM_SECONDS / 2)
            if self._stop.is_set() or time.monotonic() < self._calm_at:
                continue
            with self._trying:
                for key in [*self._schedules]:
                    if not self._stop.is_set() and self._is_due(key, self._batcher.residents[key]):
                        self._advance(key)

    def _is_due(self, key: str, resident: Resident) -> bool:
        is_wanted = resident.load_request.autotune == "at_once" or self._batcher.worked_seconds[key] > _BUSY_SECONDS
        return is_wanted and time.monotonic() > self._schedules[key].retry_at

    def _advance(self, key: str) -> None:
        schedule = self._schedules[key]
        if self._try_next(key, again=bool(schedule.retry_at)):
            schedule.retry_at = 0
        elif self._batcher.residents[key].loaded.tuning.postponed:
            schedule.retry_at = time.monotonic() + schedule.retry_seconds
            schedule.retry_seconds = min(2 * schedule.retry_seconds, _LONGEST_RETRY_SECONDS)
        else:
            del self._schedules[key]

    def _try_next(self, key: str, *, again: bool = False) -> bool:
        from tripod.worker.autotuning.trial import Trial  # The start does not wait for what only a trial needs.

        return Trial(self._adapter, self._batcher, key, self._schedules[key].path, self._stop).run(again=again)
