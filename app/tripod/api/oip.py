"""The Open Inference Protocol, version 2, as Triton's and KServe's clients speak it."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from tripod.api import oip_answers, schemas, tensors
from tripod.api.body import parsed, read_body, while_client_waits
from tripod.api.intake import front_of, ticket_for
from tripod.api.openapi import BINARY, CONTROL_ERRORS, IMAGE_ERRORS, MODEL_ERRORS, documented, parameter
from tripod.api.problems import json_response
from tripod.api.status import control_of
from tripod.devices.routes import ServedModel
from tripod.errors import Code, RequestError
from tripod.inference.request import Answer
from tripod.inference.request import Request as Inference

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

_VERSION = "1"
_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "model_repository", "parameters"]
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
                    "outputs": {"type": "array", "items": {"type": "object", "required": ["name"]}, "maxItems": 1},
                    "parameters": {"type": "object"},
                },
            }
        },
        "application/octet-stream": {"schema": BINARY},
    },
}


def _model_route(method: str, suffix: str, answer: Any, errors: Sequence[Code], **extra: Any) -> Callable[[Any], Any]:
    """Registers a route with and without a version."""
    name, versioned = parameter("name", "The model.", "path"), parameter("version", "Always 1.", "path")

    def register(handler: Any) -> Any:
        for infix, parameters in (("", [name]), ("/versions/{version}", [name, versioned])):
            described = documented(answer, errors, "oip", parameters=parameters, **extra)
            router.add_api_route(f"/models/{{name}}{infix}{suffix}", handler, methods=[method], **described)
        return handler

    return register


def _model(request: Request) -> ServedModel:
    model = front_of(request).model(request.path_params["name"])
    if request.path_params.get("version", _VERSION) != _VERSION:
        raise RequestError("model_not_found", f"{model.name} has only version {_VERSION}; ask for that, or for none")
    return model


@router.get("", **documented(schemas.OipServer, protocol="oip"))
async def server() -> Response:
    """The server's name, version and extensions."""
    return json_response(schemas.OipServer(name="tripod", version=version("tripod-server"), extensions=_EXTENSIONS))


@router.get("/health/live", **documented(schemas.OipHealth, protocol="oip", public=True))
async def live(request: Request) -> Response:
    """Liveness."""
    return json_response(schemas.OipHealth(live=True, ready=front_of(request).is_ready))


@router.get("/health/ready", **documented(schemas.OipHealth, protocol="oip", public=True, also=503))
async def ready(request: Request) -> Response:
    """Readiness."""
    is_ready = front_of(request).is_ready
    return json_response(schemas.OipHealth(live=True, ready=is_ready), 200 if is_ready else 503)


@_model_route("GET", "/ready", schemas.OipReady, MODEL_ERRORS)
async def model_ready(request: Request) -> Response:
    """200 while the model has a working device."""
    model = _model(request)
    if not model.ready:
        raise RequestError("no_device", model.failure)
    return json_response(schemas.OipReady(name=model.name, ready=True))


@_model_route("GET", "", schemas.OipModel, MODEL_ERRORS)
async def metadata(request: Request) -> Response:
    """The model's input and output."""
    model = _model(request)
    prepared, image = model.prepared, model.prepared.model.input
    return json_response(
        schemas.OipModel(
            name=model.name,
            versions=[_VERSION],
            platform="tripod",
            inputs=[
                {"name": image.name, "datatype": tensors.DATATYPES[image.dtype], "shape": [-1, *image.shape(1)[1:]]}
            ],
            outputs=[{"name": prepared.facts.output_name, "datatype": "FP32", "shape": [-1, prepared.classes]}],
        )
    )


@_model_route("GET", "/config", schemas.OipConfig, MODEL_ERRORS)
async def config(request: Request) -> Response:
    """The same, in the form of Triton's model configuration."""
    model = _model(request)
    prepared, image = model.prepared, model.prepared.model.input
    described = {"data_type": f"TYPE_{tensors.DATATYPES[image.dtype]}", "format": f"FORMAT_{image.layout.upper()}"}
    return json_response(
        schemas.OipConfig(
            name=model.name,
            platform="tripod",
            max_batch_size=front_of(request).settings.max_images,
            input=[{"name": image.name, **described, "dims": image.shape(1)[1:]}],
            output=[{"name": prepared.facts.output_name, "data_type": "TYPE_FP32", "dims": [prepared.classes]}],
        )
    )


@_model_route(
    "POST",
    "/infer",
    schemas.OipResponse,
    IMAGE_ERRORS,
    requestBody=_INFER_BODY,
    content={"application/octet-stream": {"schema": BINARY}},
)
async def infer(request: Request) -> Response:
    """The model's own output, with no activation added. One bad image fails the request."""
    front = front_of(request)
    _model(request)
    ticket = ticket_for(request)
    body = await read_body(request, front, ticket)
    model = _model(request)
    prepared = model.prepared
    with front.using(model):
        arguments = request.headers.get(tensors.JSON_LENGTH), prepared.model.input, prepared.facts.output_name
        asked = await parsed(body, lambda: tensors.parse(body, *arguments, front.settings.max_images))
        answer_bytes = oip_answers.held_bytes(prepared, asked)
        pin = model.pin(asked.device or request.query_params.get("device"))
        inference = Inference(model=model, images=asked.images, output="raw", pin=pin, answer_bytes=answer_bytes)
        async with while_client_waits(request):
            results = await front.classify(inference, ticket)
    for index, result in enumerate(results):
        if isinstance(result, RequestError):
            raise RequestError(result.code, f"image {index}: {result.detail}")
    found = [result for result in results if isinstance(result, Answer)]
    return await oip_answers.respond(model, _VERSION, asked, found, front.settings.request_timeout)


async def _options(request: Request) -> dict[str, Any]:
    body = await read_body(request, front_of(request), ticket_for(request), _OPTIONS_BYTES)
    try:
        options = orjson.loads(body or b"{}")
    except orjson.JSONDecodeError:
        options = None
    if not isinstance(options, dict):
        raise RequestError("bad_request", "the body is not a JSON object; send {} or nothing")
    return options


@router.post("/repository/index", **documented(list[schemas.OipIndexEntry], (*_BODY_ERRORS, "load_failed"), "oip"))
async def index(request: Request) -> Response:
    """The models that are served or, with model control, could be. `{"ready": true}` lists only those that answer."""
    only_ready = (await _options(request)).get("ready") is True
    front = front_of(request)
    on_disk = await control_of(request).available() if front.settings.allow_model_control else []
    reasons = dict.fromkeys(on_disk, "unloaded")
    reasons |= {name: "" if model.ready else model.failure for name, model in front.routes.models.items()}
    return json_response(
        [
            schemas.OipIndexEntry(
                name=name, version=_VERSION, state="UNAVAILABLE" if reason else "READY", reason=reason
            )
            for name, reason in reasons.items()
            if not (only_ready and reason)
        ]
    )


@router.post(
    "/repository/models/{name}/load", **documented(schemas.OipControl, (*_BODY_ERRORS, *CONTROL_ERRORS), "oip")
)
async def load(request: Request, name: str) -> Response:
    """Load or replace a model from the served folder. Needs --allow-model-control."""
    if (await _options(request)).get("parameters"):
        raise RequestError("bad_request", "no route takes a model's files or config; put them in the served folder")
    await control_of(request).load(name)
    return json_response(schemas.OipControl(name=name, load=True))


@router.post("/repository/models/{name}/unload", **documented(schemas.OipControl, CONTROL_ERRORS, "oip"))
async def unload(request: Request, name: str) -> Response:
    """Unload a model. Needs --allow-model-control."""
    await control_of(request).unload(name)
    return json_response(schemas.OipControl(name=name, unload=True))
