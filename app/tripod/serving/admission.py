"""Bounds the work that the server has accepted, in requests and in bytes."""

from typing import Self

from tripod.errors import RequestError


class Admission:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.max_requests = max_requests
        self.max_bytes = max_bytes
        self.requests = 0
        self.size_bytes = 0

    def check(self) -> None:
        if self.requests >= self.max_requests:
            raise _full(f"{self.requests} requests", "--max-queue")


class Ticket:
    """Bytes count as they arrive and the request once it is whole, so a stalled upload holds little."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._requests = 0
        self._size_bytes = 0

    def __enter__(self) -> Self:
        self._admission.check()
        return self

    def __exit__(self, *_: object) -> None:
        self._admission.requests -= self._requests
        self._admission.size_bytes -= self._size_bytes

    def hold(self, size_bytes: int) -> None:
        admission = self._admission
        others_bytes = admission.size_bytes - self._size_bytes
        # An idle server admits anything within the limits of one request.
        if others_bytes and admission.size_bytes + size_bytes > admission.max_bytes:
            raise _full(f"{others_bytes >> 20} MiB of requests", "--max-queue-bytes")
        admission.size_bytes += size_bytes
        self._size_bytes += size_bytes

    def admit(self, size_bytes: int) -> None:
        self._admission.check()
        self.hold(size_bytes)
        self._admission.requests += 1
        self._requests += 1


def _full(held: str, setting: str) -> RequestError:
    return RequestError("queue_full", f"the server already holds {held}; try again shortly, or raise {setting}")
