"""Describes routes that read their own bodies and parameters, which FastAPI therefore cannot see."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from tripod.api import schemas
from tripod.api.problems import Protocol, status_of
from tripod.api.uploads import QUERY_ONLY
from tripod.errors import Code

IMAGE_ERRORS: tuple[Code, ...] = (
    *("bad_request", "empty_image", "model_not_found", "device_not_found", "upload_timeout", "too_large"),
    *("not_an_image", "damaged_image", "queue_full", "inference_failed", "no_device", "deadline_exceeded"),
    *("model_unavailable", "forbidden"),
)
MODEL_ERRORS: tuple[Code, ...] = ("model_not_found", "no_device", "model_unavailable", "deadline_exceeded", "forbidden")
CONTROL_ERRORS: tuple[Code, ...] = ("model_not_found", "no_device", "forbidden", "load_failed")

BINARY = {"type": "string", "format": "binary"}
# One grey pixel, as a PNG.
EXAMPLE_IMAGE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
_WHERE = {"name": "cat.png", "device": "cpu", "fallback": False}
_CAT = {"index": 285, "label": "Egyptian cat", "score": 0.499}
_MODEL = {"model": "resnet-50", "version": "1"}
_EXAMPLES = {
    "/v1/classify": {**_MODEL, "results": [{**_WHERE, "predictions": [_CAT]}]},
    "/v1/embed": {**_MODEL, "results": [{**_WHERE, "embedding": [0.6, 0.0, 0.8]}]},
    "/v1/explain": {**_MODEL, **_WHERE, "prediction": _CAT, "heat": [[0.0, 0.25], [0.1, 1.0]]},
}
_ERROR_BODIES: dict[Protocol, tuple[str, type]] = {
    "tripod": ("application/problem+json", schemas.Problem),
    "oip": ("application/json", schemas.OipError),
    "torchserve": ("application/json", schemas.TorchServeError),
}


def parameter(name: str, description: str, where: str = "query", **schema: Any) -> dict[str, Any]:
    schema = {"type": "string", **schema}
    return {"name": name, "in": where, "required": where == "path", "description": description, "schema": schema}


VERSION_IN_QUERY = parameter("version", "A version folder's name. Without it, the default version.")
_TEXTS: dict[str, Any] = {"type": "array", "items": {"type": "string"}}
_PARAMETERS = [
    parameter("model", "May be left out when one model is served."),
    VERSION_IN_QUERY,
    parameter("top_k", "How many classes to give; 0 gives every score.", type="integer", minimum=0, default=5),
    parameter("device", "Pins the request to one of the model's devices, such as opencl or cuda:1."),
    parameter("class", "The class to explain, by its label or number. Without it, the best."),
    parameter("classes", "For CLIP and SigLIP, words to choose among; otherwise, the labels to keep.", **_TEXTS),
    parameter("min_score", "Drops predictions below it, such as 0.5. Without it, the model's own.", type="number"),
    parameter("whole", "Gives a thumbnail of the whole upright image, not the model's crop.", type="boolean"),
    parameter("region", "X,Y,W,H in pixels of the upright image, such as 40,0,320,240. Each has a result.", **_TEXTS),
    parameter("tiles", "Overlapping regions that cover each image: auto, or columns by rows such as 3x2."),
    parameter("frames", "Gives a result for each page or frame.", enum=["all"]),
    parameter("every", "Gives a result for a frame every so many seconds of a video or an animation.", type="number"),
    parameter("combine", "Gives one result for each file, from those of its tiles and frames.", enum=["max", "mean"]),
]


def for_images(names: Collection[str]) -> dict[str, Any]:
    """Return the OpenAPI description of the parameters and the body of a route that takes image files."""
    own = [each for each in _PARAMETERS if each["name"] in names]
    in_body = {
        each["name"]: {"description": "As in the URL, which wins."} for each in own if each["name"] not in QUERY_ONLY
    }
    as_json = {"type": "object", "required": ["images"], "properties": {"images": {**_TEXTS, "minItems": 1}, **in_body}}
    body = {
        "required": True,
        "description": "Files under any field names, one image as the body, or base64. The bytes decide, not the type.",
        "content": {
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"image": {"type": "array", "items": BINARY}}}
            },
            "application/octet-stream": {"schema": BINARY},
            "application/json": {"schema": as_json, "example": {"images": [EXAMPLE_IMAGE]}},
        },
    }
    return {"parameters": own, "requestBody": body}


def documented(
    answer: Any,
    errors: Sequence[Code] = (),
    protocol: Protocol = "tripod",
    *,
    public: bool = False,
    also: int | None = None,
    content: dict[str, Any] | None = None,
    **extra: Any,
) -> dict[str, Any]:
    """Return the keyword arguments that document a route's responses. `also` is a second status with the same body."""
    media_type, body = _ERROR_BODIES[protocol]
    codes = defaultdict(list)
    for code in errors if public else (*errors, "unauthorized"):
        codes[status_of(code, protocol)].append(code)
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    responses: dict[int | str, Any] = {
        status: {"description": ", ".join(names), "content": {media_type: {"schema": schema}}}
        for status, names in sorted(codes.items())
    }
    if also:
        responses[also] = {"description": "Not ready", "model": answer}
    if content:
        responses[200] = {"content": content}
    return {
        "response_model": answer,
        "responses": responses,
        "openapi_extra": extra | ({"security": []} if public else {}),
    }


def describe(app: FastAPI, *, keyed: bool) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    known = document["components"]["schemas"]
    for _, body in _ERROR_BODIES.values():
        known[body.__name__] = TypeAdapter(body).json_schema()
    # FastAPI's own validation never fails here: every declared parameter is a plain string.
    for operation in (each for path in document["paths"].values() for each in path.values()):
        if operation["responses"].get("422", {}).get("description") == "Validation Error":
            del operation["responses"]["422"]
    for path, example in _EXAMPLES.items():
        document["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]["example"] = example
    document["servers"] = [{"url": "."}]  # Also right below a prefix, or behind a proxy.
    for name in ("HTTPValidationError", "ValidationError"):
        known.pop(name, None)
    if keyed:
        document["components"]["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
        }
        document["security"] = [{"bearer": []}, {"header": []}]
    return document
