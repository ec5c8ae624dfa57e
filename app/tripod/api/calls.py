"""What a request needs on any protocol: the API key, its id, its place within the limits, and its record."""

import hashlib
import hmac
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Mapping

from tripod.errors import Code, RequestError
from tripod.inference.admission import Ticket
from tripod.inference.front import Front
from tripod.supervisor.routes import ServedModel

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
_REQUEST_ID = re.compile(rb"[\w.:/+=-]{1,128}")
_REFUSALS = ("too_large", "unauthorized", "queue_full")
_REFUSAL_SECONDS = 10
_next_line: dict[Code | None, float] = {}
_left_out: Counter[Code | None] = Counter()


def _is_due(code: Code | None) -> bool:
    """Return whether to log a refusal now.

    Each front logs one of each code in `_REFUSAL_SECONDS`, and its next line says how many were left out.
    """
    if (now := time.monotonic()) < _next_line.get(code, 0):
        _left_out[code] += 1
        return False
    _next_line[code] = now + _REFUSAL_SECONDS
    return True


class ApiKey:
    """Checks the key that a request offers. If the server has no key, every request is admitted."""

    def __init__(self, key: str | None) -> None:
        self._digest = hashlib.sha256(key.encode()).digest() if key else None

    def matches(self, offered: bytes) -> bool:
        # Comparing digests hides the key's length too.
        return self._digest is None or hmac.compare_digest(hashlib.sha256(offered).digest(), self._digest)

    def admits(self, headers: Mapping[bytes, bytes]) -> bool:
        if self.matches(headers.get(b"x-api-key", b"")):
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and self.matches(token.strip())

    @staticmethod
    def refusal() -> RequestError:
        detail = "this server needs its API key; send it as Authorization: Bearer KEY, or in X-API-Key"
        return RequestError("unauthorized", detail)


class Call:
    """Tracks one request on any protocol: its id, admission ticket, model and outcome.

    `status` is an HTTP status, for gRPC too.
    """

    __slots__ = ("_started", "_ticket", "error", "front", "id", "model", "status")

    def __init__(self, front: Front, given_id: bytes) -> None:
        self.front, self._started = front, time.monotonic()
        self.id = given_id.decode() if _REQUEST_ID.fullmatch(given_id) else os.urandom(8).hex()
        self.status = CLIENT_LEFT
        self.error: tuple[Code, str] | None = None
        self.model: tuple[str, str] | None = None
        """The name and version of the model that the metrics count this request under."""
        self._ticket: Ticket | None = None

    def enter(self) -> Ticket:
        """Return the request's admission ticket, taking one if it has none. `end` releases the ticket."""
        self._ticket = self._ticket or Ticket(self.front.admission)
        return self._ticket

    def select_model(self, name: str | None, version: str | None) -> ServedModel | None:
        """Record which model the request is for, and return that model if it is loaded.

        Raises `RequestError` if no such model or version is served.
        """
        route = self.front.routes.model(name).version(version)
        self.model = route.name, route.version
        return self.front.loaded(name, version)

    def bug(self) -> RequestError:
        """Log the exception that is being handled, and return the error to send to the client."""
        log.exception("A request failed", extra={"fields": {"request_id": self.id}})
        return RequestError("inference_failed", f"Tripod has a bug; please report it with the log of request {self.id}")

    def end(self, route: str, method: str, path: str, *, is_timed: bool) -> None:
        """Release the ticket, count the request in the metrics, and log it if that is due."""
        if self._ticket:
            self._ticket.release()
        metrics, status, seconds = self.front.metrics, self.status, time.monotonic() - self._started
        metrics.requests(route, status).inc()
        if self.model:
            metrics.model_request(*self.model, status, seconds)
        code, detail = self.error or (None, None)
        if code:
            metrics.error(code, self.model)
        elif is_timed and status == 200:
            metrics.total.observe(seconds)
        serious = code in ("inference_failed", "deadline_exceeded")
        access_log = self.front.settings.access_log
        if serious or access_log or (code in _REFUSALS and _is_due(code)):
            fields = {"request_id": self.id, "method": method, "path": path, "status": status}
            fields["ms"] = round(seconds * 1000, 1)
            if left_out := _left_out.pop(code, 0):
                fields["not_logged"] = left_out
            log.log(
                logging.WARNING if serious or code in _REFUSALS else logging.INFO,
                "%s",
                detail or "request",
                extra={"fields": fields},
            )
