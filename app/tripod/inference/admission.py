"""Bounds the work that the server has accepted, in requests and in bytes, over all its fronts."""

from collections.abc import Iterator
from contextlib import contextmanager

from tripod.errors import RequestError
from tripod.processes.counters import Column, SharedCounters

_REQUESTS, _BYTES, _OUTSIZE_BYTES = Column.REQUESTS, Column.BYTES, Column.OUTSIZE_BYTES


class Admission:
    """Counts the accepted requests and their bytes over all fronts, and refuses those over the limits.

    One request at a time that needs over half of the byte limit is counted separately as outsize, so that neither it
    nor the small requests starve.
    """

    def __init__(self, max_requests: int, max_bytes: int, counters: SharedCounters) -> None:
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._counters = counters
        self._outsize: Ticket | None = None

    @property
    def requests(self) -> int:
        return self._counters.total(_REQUESTS)

    @property
    def size_bytes(self) -> int:
        return self._counters.total(_BYTES) + self._counters.total(_OUTSIZE_BYTES)

    def check(self) -> None:
        if (requests := self.requests) >= self._max_requests:
            raise _full(f"{requests} requests", "--max-queue")

    def enter(self) -> None:
        self._counters.own[_REQUESTS] += 1
        if self.requests > self._max_requests:
            self._counters.own[_REQUESTS] -= 1
            raise _full(f"{self._max_requests} requests", "--max-queue")

    def take(self, ticket: "Ticket", size_bytes: int) -> None:
        counters, own = self._counters, self._counters.own
        if ticket is self._outsize:
            own[_OUTSIZE_BYTES] += size_bytes
            return
        own[_BYTES] += size_bytes
        if counters.total(_BYTES) <= self._max_bytes:
            return
        own[_BYTES] -= size_bytes
        whole_bytes = ticket.size_bytes + size_bytes
        if not self._outsize and 2 * whole_bytes > self._max_bytes:
            own[_OUTSIZE_BYTES] = whole_bytes
            if counters.total(_OUTSIZE_BYTES) == whole_bytes:
                own[_BYTES] -= ticket.size_bytes
                self._outsize = ticket
                return
            own[_OUTSIZE_BYTES] = 0
        raise _full(f"{(self.size_bytes - ticket.size_bytes) >> 20} MiB of requests", "--max-queue-bytes")

    @contextmanager
    def waiting_for_a_load(self, size_bytes: int) -> Iterator[None]:
        """Count a request while it waits for a model to load.

        Such requests may take half of each limit, so that the loaded models go on answering.
        """
        counters, own = self._counters, self._counters.own
        own[Column.LOAD_WAITERS] += 1
        own[Column.LOAD_WAITING_BYTES] += size_bytes
        try:
            others = counters.total(Column.LOAD_WAITERS) - 1
            if others and 2 * others >= self._max_requests:
                raise _full(f"{others} requests that wait for models to load", "--max-queue")
            if others and 2 * (total_bytes := counters.total(Column.LOAD_WAITING_BYTES)) > self._max_bytes:
                held = f"{(total_bytes - size_bytes) >> 20} MiB of requests that wait for models to load"
                raise _full(held, "--max-queue-bytes")
            yield
        finally:
            own[Column.LOAD_WAITERS] -= 1
            own[Column.LOAD_WAITING_BYTES] -= size_bytes

    def give_back(self, ticket: "Ticket") -> None:
        own = self._counters.own
        own[_REQUESTS] -= ticket.is_admitted
        if ticket is self._outsize:
            own[_OUTSIZE_BYTES], self._outsize = 0, None
        else:
            own[_BYTES] -= ticket.size_bytes


class Ticket:
    """One request's share of the admission limits.

    Its bytes count as they arrive, and the request itself only once it is whole, so a stalled upload holds little.
    """

    def __init__(self, admission: Admission) -> None:
        admission.check()
        self._admission = admission
        self.is_admitted = False
        self.size_bytes = 0

    def hold(self, size_bytes: int) -> None:
        self._admission.take(self, size_bytes)
        self.size_bytes += size_bytes

    def admit(self, size_bytes: int) -> None:
        self._admission.enter()
        self.is_admitted = True
        self.hold(size_bytes)

    def release(self) -> None:
        self._admission.give_back(self)


def _full(held: str, setting: str) -> RequestError:
    return RequestError("queue_full", f"the server already holds {held}; try again shortly, or raise {setting}")
