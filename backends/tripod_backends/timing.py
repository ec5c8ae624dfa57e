"""Keeps a session busy while it is timed."""

from collections import deque
from collections.abc import Callable, Iterable

from tripod_backends.model import Batch, Scores
from tripod_backends.seam import Session


def run_batches(session: Session, batches: Iterable[Batch]) -> None:
    """Run the batches with as many in flight as the session allows, as a busy worker does."""
    started: deque[Callable[[], Scores]] = deque()
    for batch in batches:
        started.append(session.start(batch))
        if len(started) == session.in_flight:
            started.popleft()()
    for collect in started:
        collect()
