"""The REST routes of the Open Inference Protocol."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from tripod.api import answers, schemas
from tripod.api.body import CancelOnDisconnect, parsed, read_body
from tripod.api.intake import call_of, device_headers, front_of
from tripod.api.oip import outputs, service, tensors
from tripod.api.oip.statistics import statistics
from tripod.api.openapi import BINARY, CONTROL_ERRORS, EXAMPLE_IMAGE, IMAGE_ERRORS, MODEL_ERRORS, documented, parameter
from tripod.api.problems import json_response
from tripod.api.status import control_of
from tripod.errors import Code, RequestError

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

_BODY_ERRORS: tuple[Code, ...] = ("bad_request", "upload_timeout", "too_large", "queue_full")
_OPTIONS_BYTES = 64 << 10
_TENSOR = {
    "type": "object",
    "required": ["name", "shape", "datatype"],
    "properties": {
        "name": {"type": "string"},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "datatype": {"enum": ["FP32", "FP16", "FP64", "UINT8", "BYTES"]},
        "data": {"type": "array"},
        "parameters": {"type": "object"},
    },
}
_INFER_BODY = {
    "required": True,
    "description": f"A ready tensor, or image files as BYTES. Binary data follows {tensors.JSON_LENGTH} bytes of JSON.",
    "content": {
        "application/json": {
            "schema": {
                "type": "object",
                "required": ["inputs"],
                "properties": {
                    "id": {"type": "string"},
                    "inputs": {"type": "array", "items": _TENSOR, "minItems": 1, "maxItems": 1},
                    "outputs": {
                        "type": "array",
                        "items": {"type": "object", "required": ["name"]},
                        "maxItems": tensors.MOST_OUTPUTS,
                    },
                    "parameters": {"type": "object"},
                },
            },
            "example": {"inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": [EXAMPLE_IMAGE]}]},
        },
        "application/octet-stream": {"schema": BINARY},
    },
}


def _model_route(method: str, suffix: str, answer: Any, errors: Sequence[Code], **extra: Any) -> Callable[[Any], Any]:
    """Return a decorator that registers a model's route, both with and without a version in its path."""
    name, versioned = parameter("name", "The model.", "path"), parameter("version", "A version folder's name.", "path")

    def register(handler: Any) -> Any:
        for infix, parameters in (("", [name]), ("/versions/{version}", [name, versioned])):
            described = documented(answer, errors, "oip", parameters=parameters, **extra)
            router.add_api_route(f"/models/{{name}}{infix}{suffix}", handler, methods=[method], **described)
        return handler

    return register


def _named(request: Request) -> tuple[str, str | None]:
    """Return the model and the version in a request's path. Raises `RequestError` if its key may not use them."""
    return call_of(request).permit(str(request.path_params["name"])), request.path_params.get("version")


@router.get("", **documented(schemas.OipServer, protocol="oip"))
async def server() -> Response:
    """The server's name, version and extensions."""
    return json_response(service.server())


@router.get("/health/live", **documented(schemas.OipHealth, protocol="oip", public=True))
async def live(request: Request) -> Response:
    """200 while the server runs, also during loading."""
    return json_response(schemas.OipHealth(live=True, ready=front_of(request).is_ready))


@router.get("/health/ready", **documented(schemas.OipHealth, protocol="oip", public=True, also=503))
async def ready(request: Request) -> Response:
    """200 while the server should be sent traffic."""
    is_ready = front_of(request).is_ready
    return json_response(schemas.OipHealth(live=True, ready=is_ready), 200 if is_ready else 503)


@router.get("/models/stats", **documented(schemas.OipStatistics | schemas.OipModel, MODEL_ERRORS, "oip"))
async def all_statistics(request: Request) -> Response:
    """Every model's statistics. If a model is called stats, this route gives that model's metadata instead."""
    call = call_of(request)
    if "stats" in call.routes.models:
        return json_response(await service.metadata(call.front, "stats", None))
    return json_response(await statistics(call, None, None))


@_model_route("GET", "/stats", schemas.OipStatistics, MODEL_ERRORS)
async def model_statistics(request: Request) -> Response:
    """The model's counts and times since the server started, over all protocols."""
    return json_response(await statistics(call_of(request), *_named(request)))


@_model_route("GET", "/ready", schemas.OipReady, MODEL_ERRORS)
async def model_ready(request: Request) -> Response:
    """200 while the model would answer, if need be after loading."""
    service.check_ready(front_of(request), *_named(request))
    return json_response(schemas.OipReady(name=request.path_params["name"], ready=True))


@_model_route("GET", "", schemas.OipModel, MODEL_ERRORS)
async def metadata(request: Request) -> Response:
    """The model's versions, input and outputs."""
    return json_response(await service.metadata(front_of(request), *_named(request)))


@_model_route("GET", "/config", schemas.OipConfig, MODEL_ERRORS)
async def config(request: Request) -> Response:
    """The model's input and outputs, in the form of Triton's model configuration."""
    return json_response(await service.config(front_of(request), *_named(request)))


@_model_route(
    "POST",
    "/infer",
    schemas.OipResponse,
    IMAGE_ERRORS,
    requestBody=_INFER_BODY,
    content={"application/octet-stream": {"schema": BINARY}},
)
async def infer(request: Request) -> Response:
    """The model's own outputs, with no activation added. One bad image fails the request."""
    front, call = front_of(request), call_of(request)
    call.select_model(*_named(request))
    body = await read_body(request, front, call.enter())
    parse = partial(tensors.parse, body, request.headers.get(tensors.JSON_LENGTH), request.query_params.get("device"))
    async with CancelOnDisconnect(request):
        done = await service.infer(
            call, *_named(request), lambda own: parsed(len(body), partial(parse, own, front.settings.max_images))
        )
    return await _respond(done, front.settings.request_timeout)


async def _respond(done: service.Inferred, seconds: float) -> Response:
    """Build an inference response: its JSON, followed by any binary tensors."""
    described, binary, headers = deque[bytes](), deque[bytes](), device_headers(done.model, done.found)
    for wanted in done.asked.outputs:
        output, rows = outputs.described(done.interface, wanted, len(done.found)), outputs.rows(wanted, done.found)
        described += [b","] * bool(described)
        if wanted.binary:
            binary += (data := await answers.built(rows))
            described.append(orjson.dumps(output | {"parameters": {"binary_data_size": sum(map(len, data))}}))
        else:
            described += await answers.built(answers.around(output | {"data": [answers.ITEMS]}, rows))
    body = {
        **({} if done.asked.id is None else {"id": done.asked.id}),
        "model_name": done.model.name,
        "model_version": done.model.version,
        "parameters": done.parameters,
        "outputs": [answers.ITEMS],
    }
    before, after = answers.around(body, ())
    parts, media_type = deque([before, *described, after]), "application/json"
    if binary:
        headers[tensors.JSON_LENGTH], media_type = str(sum(map(len, parts))), "application/octet-stream"
        parts += binary
    if sum(map(len, parts)) > answers.SMALL_BYTES:
        return answers.PacedResponse(parts, media_type, seconds, headers)
    return Response(b"".join(parts), headers=headers, media_type=media_type)


async def _options(request: Request) -> dict[str, Any]:
    body = await read_body(request, front_of(request), call_of(request).enter(), _OPTIONS_BYTES)
    try:
        options = orjson.loads(body or b"{}")
    except orjson.JSONDecodeError:
        options = None
    if not isinstance(options, dict):
        raise RequestError("bad_request", "the body is not a JSON object; send {} or nothing")
    return options


@router.post("/repository/index", **documented(list[schemas.OipIndexEntry], (*_BODY_ERRORS, "load_failed"), "oip"))
async def index(request: Request) -> Response:
    """The versions that are served or, with model control, could be. `{"ready": true}` lists those in memory."""
    only_ready = (await _options(request)).get("ready") is True
    return json_response(await service.index(call_of(request), only_ready=only_ready))


@router.post(
    "/repository/models/{name}/load", **documented(schemas.OipControl, (*_BODY_ERRORS, *CONTROL_ERRORS), "oip")
)
async def load(request: Request, name: str) -> Response:
    """Load or replace a model from the served folder. Needs --allow-model-control."""
    service.refuse_overrides((await _options(request)).get("parameters"))
    await control_of(request).load(call_of(request).permit_control(name), None)
    return json_response(schemas.OipControl(name=name, load=True))


@router.post("/repository/models/{name}/unload", **documented(schemas.OipControl, CONTROL_ERRORS, "oip"))
async def unload(request: Request, name: str) -> Response:
    """Unload a model. Needs --allow-model-control."""
    await control_of(request).unload(call_of(request).permit_control(name))
    return json_response(schemas.OipControl(name=name, unload=True))
