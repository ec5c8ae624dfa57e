"""What a request has on any protocol: its id, its key's rights, its place within the limits, and its log line."""

import logging
import os
import re
import time
from collections import Counter
from collections.abc import Mapping
from typing import overload

from tripod.errors import Code, RequestError
from tripod.inference.admission import Ticket
from tripod.inference.front import Front
from tripod.inference.keys import NOBODY
from tripod.supervisor.routes import Routes, ServedModel, UnknownModel, listing

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
_REQUEST_ID = re.compile(rb"[\w.:/+=-]{1,128}")
_REFUSALS = ("too_large", "unauthorized", "forbidden", "queue_full")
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


class Call:
    """Tracks one request on any protocol: its id, API key, admission ticket, model and outcome.

    `status` is an HTTP status, for gRPC too.
    """

    __slots__ = ("_started", "_ticket", "error", "front", "id", "key", "model", "status", "trace_id")

    def __init__(self, front: Front, given_id: bytes) -> None:
        self.front, self._started = front, time.monotonic()
        self.id = given_id.decode() if _REQUEST_ID.fullmatch(given_id) else os.urandom(8).hex()
        self.key = NOBODY
        self.status = CLIENT_LEFT
        self.error: tuple[Code, str] | None = None
        self.model: tuple[str, str] | None = None
        """The name and version of the model that the metrics count this request under."""
        self.trace_id: str | None = None
        self._ticket: Ticket | None = None

    def authenticate(self, headers: Mapping[bytes, bytes]) -> None:
        """Give the request the rights of the key in its headers. Raises `RequestError` if it has no valid key."""
        if (key := self.front.keys.identify(headers)) is None:
            detail = "this server needs its API key; send it as Authorization: Bearer KEY, or in X-API-Key"
            raise RequestError("unauthorized", detail)
        self.key = key

    @property
    def routes(self) -> Routes:
        """The routes of the models that the request's key may use. Every list of models is made from these."""
        return self.front.routes if self.key.models is None else self.front.routes.only(self.key.models)

    @overload
    def permit(self, name: str) -> str: ...
    @overload
    def permit(self, name: None) -> str | None: ...
    def permit(self, name: str | None) -> str | None:
        """Return the name of the model to use, or raise `RequestError` if the request's key may not use that model.

        A request that names no model gets its key's only one. A refusal does not tell whether the model exists.
        """
        if (allowed := self.key.models) is None or name in allowed:
            return name
        if not name and allowed:
            return next(iter(allowed)) if len(allowed) == 1 else self.routes.model(None).default.name
        raise RequestError(
            "forbidden",
            f"the key {self.key.name} may not use {f'the model {name[:100]!r}' if name else 'any model'}; its models "
            f"are: {listing(sorted(allowed))}. Use another key, or add the model to this one in the --access-file",
        )

    def permit_control(self, name: str) -> str:
        """Return the name of the model to load or unload, or raise `RequestError` if the request's key may not."""
        if not self.key.control:
            raise RequestError(
                "forbidden",
                f"the key {self.key.name} may not load or unload models; use another key, or give this one "
                "control = true in the --access-file",
            )
        return self.permit(name)

    def enter(self) -> Ticket:
        """Return the request's admission ticket, taking one if it has none. `end` releases the ticket."""
        self._ticket = self._ticket or Ticket(self.front.admission)
        return self._ticket

    def select_model(self, name: str | None, version: str | None) -> ServedModel | None:
        """Record which model the request is for, and return that model if it is loaded.

        Raises `RequestError` if no such model or version is served, or if the request's key may not use it.
        """
        name = self.permit(name)
        route = self.front.routes.model(name).version(version)
        self.model = route.name, route.version
        return self.front.loaded(name, version)

    def refuse(self, error: RequestError) -> RequestError:
        """Record the error that ends the request, and return that error as the client is to read it."""
        if isinstance(error, UnknownModel):
            names = listing([name for name in error.names if self.key.allows(name)])
            error = RequestError(error.code, f"{error.detail}; {error.lead_in}: {names}")
        self.error = error.code, error.detail
        return error

    def bug(self) -> RequestError:
        """Log the exception that is being handled, and return the error to send to the client."""
        fields = {"request_id": self.id} | ({"trace_id": self.trace_id} if self.trace_id else {})
        log.exception("A request failed", extra={"fields": fields})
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
            if self.key.name:
                fields["key"] = self.key.name
            if self.trace_id:
                fields["trace_id"] = self.trace_id
            if left_out := _left_out.pop(code, 0):
                fields["not_logged"] = left_out
            log.log(
                logging.WARNING if serious or code in _REFUSALS else logging.INFO,
                "%s",
                detail or "request",
                extra={"fields": fields},
            )
