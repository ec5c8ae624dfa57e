"""The middleware that checks each HTTP request's API key, and gives it an id, its metrics, trace and log line."""

import asyncio
import base64
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tripod.api import pages, tracing
from tripod.api.calls import CLIENT_LEFT, Call
from tripod.api.problems import error_response, own_path
from tripod.errors import RequestError
from tripod.inference.front import Front

_PUBLIC = frozenset({"/", "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/ping"})
# Probes and scrapers ask for these all day, and their spans would bury those of real requests.
_UNTRACED = _PUBLIC | {"/health", "/metrics"}
# A browser cannot be made to send a bearer token for a page, but it can be asked for a password.
_PAGES = frozenset({"/docs", "/openapi.json"})


class AccessMiddleware:
    """Refuses a request that lacks a valid API key, records every request, and turns a bug into an error response."""

    def __init__(self, app: ASGIApp, front: Front) -> None:
        self._app = app
        self._front = front
        self._tracer = tracing.tracer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if (method := scope["method"]) == "HEAD":  # As some load balancers' probes send. uvicorn leaves the body out.
            scope = {**scope, "method": "GET"}
        headers, path = dict(scope["headers"]), own_path(scope)
        call = scope["tripod.call"] = Call(self._front, headers.get(b"x-request-id", b""))
        span = self._tracer.begin(call, headers) if self._tracer and path not in _UNTRACED else None

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                added = [(b"x-request-id", call.id.encode()), (b"x-content-type-options", b"nosniff")]
                if self._front.routes.draining:  # Kept-alive clients then reconnect, to another replica.
                    added.append((b"connection", b"close"))
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            if (refusal := _authenticate(call, path, headers)) is None:
                await self._app(scope, receive, send_marked)
            else:
                response = error_response(scope, refusal)
                if path == "/docs" and b"text/html" in headers.get(b"accept", b""):
                    response = await pages.docs()  # The page is empty until it has asked for the key.
                    response.status_code, response.headers["WWW-Authenticate"] = 401, "Bearer"
                elif path in _PAGES:
                    response.headers["WWW-Authenticate"] = 'Basic realm="Give the API key as the password"'
                await response(scope, receive, send_marked)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            # A server that is stopping has given this request up, and uvicorn would log a traceback for it.
            if not self._front.routes.draining:
                raise
        except Exception:
            bug = call.bug()
            if call.status == CLIENT_LEFT:
                await error_response(scope, bug)(scope, receive, send_marked)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            call.end(route, scope["method"], scope["path"], is_timed=scope["method"] in ("POST", "PUT"))
            if span:
                span.end_http(scope, method)


def _authenticate(call: Call, path: str, headers: dict[bytes, bytes]) -> RequestError | None:
    """Give a request the rights of its key. Returns the refusal if its path needs a key and it has none."""
    if path in _PUBLIC or path.startswith("/static/"):
        return None
    if path in _PAGES:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        with suppress(ValueError):
            if scheme.lower() == b"basic":
                headers = {**headers, b"authorization": b"Bearer " + base64.b64decode(token).partition(b":")[2]}
    try:
        call.authenticate(headers)
    except RequestError as refusal:
        return refusal.with_traceback(None)
    return None
