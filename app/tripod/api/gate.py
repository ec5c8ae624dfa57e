"""What every request passes: the API key on the way in; its id, metrics and log line on the way out."""

import asyncio
import base64
import hashlib
import hmac
import logging
import os
import re
import time
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tripod.api.problems import error_response, own_path
from tripod.errors import RequestError
from tripod.inference.front import Front

log = logging.getLogger(__name__)

_PUBLIC = frozenset({"/", "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/ping"})
# A browser cannot be made to send a bearer token for a page, but it can be asked for a password.
_PAGES = frozenset({"/docs", "/openapi.json"})
_REQUEST_ID = re.compile(rb"[\w.:/+=-]{1,128}")
_CLIENT_LEFT = 499


class Gate:
    """The outermost middleware."""

    def __init__(self, app: ASGIApp, front: Front) -> None:
        self._app = app
        self._front = front
        key = front.settings.key()
        self._digest = hashlib.sha256(key.encode()).digest() if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if scope["method"] == "HEAD":  # As some load balancers' probes send. The HTTP server leaves the body out.
            scope = {**scope, "method": "GET"}
        started, status, path = time.monotonic(), _CLIENT_LEFT, own_path(scope)
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = os.urandom(8).hex().encode()

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                added = [(b"x-request-id", request_id), (b"x-content-type-options", b"nosniff")]
                if self._front.routes.draining:  # Kept-alive clients then reconnect, to another replica.
                    added.append((b"connection", b"close"))
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            if self._allowed(path, headers):
                await self._app(scope, receive, send_marked)
            else:
                detail = "this server needs its API key; send it as Authorization: Bearer KEY, or in X-API-Key"
                response = error_response(scope, RequestError("unauthorized", detail))
                if path in _PAGES:
                    response.headers["WWW-Authenticate"] = 'Basic realm="Give the API key as the password"'
                await response(scope, receive, send_marked)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            if (
                not self._front.routes.draining
            ):  # Else the server is leaving without it, and uvicorn would log a traceback.
                raise
        except Exception:
            log.exception("A request failed", extra={"fields": {"request_id": request_id.decode()}})
            if status == _CLIENT_LEFT:
                detail = f"Tripod has a bug; please report it with the log of request {request_id.decode()}"
                await error_response(scope, RequestError("inference_failed", detail))(scope, receive, send_marked)
        finally:
            if ticket := scope.pop("tripod.ticket", None):
                ticket.release()
            self._record(scope, status, request_id.decode(), time.monotonic() - started)

    def _allowed(self, path: str, headers: dict[bytes, bytes]) -> bool:
        if self._digest is None or path in _PUBLIC or path.startswith("/static/"):
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [headers.get(b"x-api-key", b"")]
        if scheme.lower() == b"bearer":
            offered.append(token.strip())
        elif scheme.lower() == b"basic" and path in _PAGES:
            with suppress(ValueError):
                offered.append(base64.b64decode(token).partition(b":")[2])
        # Comparing digests hides the key's length too.
        return any(hmac.compare_digest(hashlib.sha256(each).digest(), self._digest) for each in offered)

    def _record(self, scope: Scope, status: int, request_id: str, seconds: float) -> None:
        metrics = self._front.metrics
        metrics.requests(getattr(scope.get("route"), "path", "other"), status).inc()
        code, detail = scope.get("tripod.error", (None, None))
        if code:
            metrics.errors.labels(code).inc()
        elif scope["method"] in ("POST", "PUT") and status == 200:
            metrics.total.observe(seconds)
        serious = code in ("inference_failed", "deadline_exceeded")
        if serious or self._front.settings.access_log:
            fields = {"request_id": request_id, "method": scope["method"], "path": scope["path"], "status": status}
            fields["ms"] = round(seconds * 1000, 1)
            log.log(logging.WARNING if serious else logging.INFO, "%s", detail or "request", extra={"fields": fields})
