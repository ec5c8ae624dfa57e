"""How a session is kept busy while it is timed."""

from collections import deque
from collections.abc import Callable

from tripod_backends.model import Batch, Scores
from tripod_backends.seam import Session


def run_batches(session: Session, batch: Batch, count: int) -> None:
    """Run `batch` `count` times, with as many in flight as the session allows, as a busy worker does."""
    started: deque[Callable[[], Scores]] = deque()
    for _ in range(count):
        if len(started) == session.in_flight:
            started.popleft()()
        started.append(session.start(batch))
    for collect in started:
        collect()
