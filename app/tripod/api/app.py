"""The FastAPI application around a front. Starting and stopping the front is the caller's job."""

from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tripod.api import classify, metrics, pages, status, torchserve
from tripod.api.access import AccessMiddleware
from tripod.api.oip import rest
from tripod.api.openapi import describe
from tripod.api.problems import error_response, own_path
from tripod.errors import RequestError
from tripod.inference.front import Front

_CLASSIFY_ROUTE = next(route for route in classify.router.routes if getattr(route, "name", "") == "classify")
_EXPOSED_HEADERS = (
    "X-Request-ID",
    "Retry-After",
    "Tripod-Device",
    "Tripod-Fallback",
    "Tripod-Version",
    "Inference-Header-Content-Length",
)


class _Application(FastAPI):
    """FastAPI, except that `POST /v1/classify` skips its routing and its own middleware, which take time."""

    shortcut: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_classify = scope.get("method") == "POST" and own_path(scope) == "/v1/classify"
        scope["app"] = self
        await (self.shortcut if is_classify else super().__call__)(scope, receive, send)


def create_app(front: Front) -> FastAPI:
    app = _Application(
        title="Tripod",
        summary="An inference server for image classifiers",
        version=version("tripod-server"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={RequestError: _refused, HTTPException: _unrouted},
    )
    for module in (classify, status, metrics, rest, torchserve, pages):
        app.include_router(module.router)
    app.add_middleware(_guarded, front=front)
    app.shortcut = _guarded(_classify, front=front)

    @cache
    def openapi() -> dict[str, Any]:
        return describe(app, keyed=front.settings.needs_key)

    app.openapi = openapi  # type: ignore[method-assign]
    return app


def _guarded(app: ASGIApp, front: Front) -> ASGIApp:
    """Wrap an application in the middleware that every route has: the check of API keys, and CORS if it is on."""
    app = AccessMiddleware(app, front)
    if origins := front.settings.cors_origin:
        return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS)
    return app


async def _classify(scope: Scope, receive: Receive, send: Send) -> None:
    scope["route"] = _CLASSIFY_ROUTE
    request = Request(scope, receive)
    try:
        response = await classify.classify(request)
    except RequestError as error:
        response = await _refused(request, error)
    await response(scope, receive, send)


async def _refused(request: Request, error: RequestError) -> Response:
    # The frames hold the request's body, and the error would otherwise keep them until a collection.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error_response(request.scope, error)


async def _unrouted(request: Request, error: HTTPException) -> Response:
    if error.status_code != 405:
        return error_response(request.scope, RequestError("not_found", "there is no such route; /docs lists them"))
    template = getattr(request.scope.get("route"), "path", "")
    allowed = ", ".join(request.app.openapi()["paths"].get(template, ())).upper() or (error.headers or {}).get(
        "Allow", "GET"
    )
    response = error_response(
        request.scope, RequestError("method_not_allowed", f"this route takes {allowed}; see /docs")
    )
    response.headers["Allow"] = allowed
    return response
