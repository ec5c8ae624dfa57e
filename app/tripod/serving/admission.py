"""Bounds the work that the server has accepted, in requests and in bytes."""

from tripod.errors import RequestError


class Admission:
    """One request at a time may be outsize. It is counted apart, so that neither it nor the small ones starve."""

    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.max_requests = max_requests
        self.max_bytes = max_bytes
        self.requests = 0
        self.size_bytes = 0
        self._outsize: Ticket | None = None

    def check(self) -> None:
        if self.requests >= self.max_requests:
            raise _full(f"{self.requests} requests", "--max-queue")

    def take(self, ticket: "Ticket", size_bytes: int) -> None:
        counted_bytes = self.size_bytes - (self._outsize.size_bytes if self._outsize else 0)
        if ticket is not self._outsize and counted_bytes + size_bytes > self.max_bytes:
            if self._outsize or 2 * (ticket.size_bytes + size_bytes) <= self.max_bytes:
                raise _full(f"{(self.size_bytes - ticket.size_bytes) >> 20} MiB of requests", "--max-queue-bytes")
            self._outsize = ticket
        self.size_bytes += size_bytes

    def give_back(self, ticket: "Ticket") -> None:
        self.requests -= ticket.is_admitted
        self.size_bytes -= ticket.size_bytes
        if ticket is self._outsize:
            self._outsize = None


class Ticket:
    """Bytes count as they arrive and the request once it is whole, so a stalled upload holds little."""

    def __init__(self, admission: Admission) -> None:
        admission.check()
        self._admission = admission
        self.is_admitted = False
        self.size_bytes = 0

    def hold(self, size_bytes: int) -> None:
        self._admission.take(self, size_bytes)
        self.size_bytes += size_bytes

    def admit(self, size_bytes: int) -> None:
        self._admission.check()
        self.hold(size_bytes)
        self._admission.requests += 1
        self.is_admitted = True

    def release(self) -> None:
        self._admission.give_back(self)


def _full(held: str, setting: str) -> RequestError:
    return RequestError("queue_full", f"the server already holds {held}; try again shortly, or raise {setting}")
