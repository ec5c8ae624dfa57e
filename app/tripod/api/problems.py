"""The one table from error codes to HTTP statuses, and each protocol's error body."""

from http import HTTPStatus
from typing import Literal

import orjson
from starlette.responses import Response
from starlette.types import Scope

from tripod.api import schemas
from tripod.errors import Code, RequestError

Protocol = Literal["tripod", "oip", "torchserve"]

_STATUS: dict[Code, int] = {
    "bad_request": 400,
    "empty_image": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "model_not_found": 404,
    "device_not_found": 404,
    "method_not_allowed": 405,
    "upload_timeout": 408,
    "too_large": 413,
    "not_an_image": 415,
    "damaged_image": 422,
    "load_failed": 422,
    "queue_full": 429,
    "headers_too_large": 431,
    "inference_failed": 500,
    "no_device": 503,
    "model_unavailable": 503,
    "deadline_exceeded": 504,
}
# Triton's and TorchServe's clients know bad input as 400 and a full queue as 503.
_FOREIGN_STATUS = {415: 400, 422: 400, 429: 503}
_TORCHSERVE_TYPES = {
    401: "InvalidKeyException",
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    413: "RequestTooLargeException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
    504: "ServiceUnavailableException",
}


def status_of(code: Code, protocol: Protocol) -> int:
    status = _STATUS[code]
    return status if protocol == "tripod" else _FOREIGN_STATUS.get(status, status)


def own_path(scope: Scope) -> str:
    """Return the request's path without the prefix under which Tripod is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", "")) or "/"


def protocol_of(path: str) -> Protocol:
    first = path.split("/", 2)[1] if path.startswith("/") else ""
    return "oip" if first == "v2" else "torchserve" if first in ("predictions", "ping", "models") else "tripod"


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY), status, headers, "application/json")


def error_response(scope: Scope, error: RequestError) -> Response:
    protocol = protocol_of(own_path(scope))
    status = status_of(error.code, protocol)
    if call := scope.get("tripod.call"):
        error = call.refuse(error)
    headers = {}
    if error.code in ("queue_full", "no_device"):
        headers["Retry-After"] = "1"
    elif error.code == "unauthorized":
        headers["WWW-Authenticate"] = "Bearer"
    elif error.code == "upload_timeout":
        headers["Connection"] = "close"
    if protocol == "oip":
        return json_response(schemas.OipError(error=error.detail), status, headers)
    if protocol == "torchserve":
        kind = _TORCHSERVE_TYPES.get(status, "BadRequestException")
        return json_response(schemas.TorchServeError(code=status, type=kind, message=error.detail), status, headers)
    return Response(orjson.dumps(problem(error.code, error.detail)), status, headers, "application/problem+json")


def problem(code: Code, detail: str) -> schemas.Problem:
    status = HTTPStatus(_STATUS[code])
    return {"type": "about:blank", "title": status.phrase, "status": status.value, "code": code, "detail": detail}
