"""Tripod's own routes for images."""

import difflib
from collections.abc import Mapping

import orjson
from fastapi import APIRouter, Request, Response

from tripod.api import answers, reports, schemas
from tripod.api.body import while_client_waits
from tripod.api.intake import call_of, classify_upload, front_of, read_uploads
from tripod.api.openapi import (
    BINARY,
    DEVICE_IN_QUERY,
    IMAGE_BODY,
    IMAGE_ERRORS,
    MODEL_IN_QUERY,
    VERSION_IN_QUERY,
    documented,
    parameter,
)
from tripod.api.problems import json_response
from tripod.errors import RequestError
from tripod.inference.request import Unreadable

router = APIRouter(tags=["Images"])

_PARAMETERS = ("model", "version", "top_k", "device")
_TOP_K = parameter("top_k", "How many classes to give; 0 gives every score.", type="integer", minimum=0, default=5)


@router.post(
    "/v1/classify",
    **documented(
        schemas.Classification,
        IMAGE_ERRORS,
        parameters=[MODEL_IN_QUERY, VERSION_IN_QUERY, _TOP_K, DEVICE_IN_QUERY],
        requestBody=IMAGE_BODY,
    ),
)
async def classify(request: Request) -> Response:
    """Classify one or more images. The status is 200 if any succeeds; if none does, the first decides."""
    query: Mapping[str, str] = request.query_params if request.scope["query_string"] else {}
    for key in query:
        if key not in _PARAMETERS and (close := difflib.get_close_matches(key.lower(), _PARAMETERS, 1, 0.8)):
            raise RequestError("bad_request", f"there is no parameter {key!r}; did you mean {close[0]}?")
    top_k = query.get("top_k", "5")
    if not (top_k.isascii() and top_k.isdecimal() and len(top_k) < 1000):
        raise RequestError("bad_request", f"top_k is {top_k[:40]!r}; give a whole number, or 0 for every score")
    done = await classify_upload(request, query.get("model"), query.get("version"), int(top_k))
    labels = done.model.prepared.labels
    results = (reports.result(name, result, labels) for name, result in zip(done.names, done.results, strict=True))
    name, version = done.model.name, done.model.version
    if not done.is_large:
        return json_response(schemas.Classification(model=name, version=version, results=list(results)))
    parts = answers.around({"model": name, "version": version, "results": [answers.ITEMS]}, map(orjson.dumps, results))
    seconds = front_of(request).settings.request_timeout
    return answers.PacedResponse(await answers.built(parts), "application/json", seconds)


@router.post(
    "/v1/preview",
    response_class=Response,
    **documented(
        None,
        IMAGE_ERRORS,
        content={"image/png": {"schema": BINARY}},
        parameters=[MODEL_IN_QUERY, VERSION_IN_QUERY],
        requestBody=IMAGE_BODY,
    ),
)
async def preview(request: Request) -> Response:
    """The first image as the model sees it: upright, cropped and resized."""
    front = front_of(request)
    model = await front.described(request.query_params.get("model"), request.query_params.get("version"))
    framing, ticket = model.prepared.framing, call_of(request).enter()
    file = (await read_uploads(request, ticket)).uploads[0]
    if isinstance(file, Unreadable):
        raise file.error
    ticket.admit(framing.size_bytes)
    async with while_client_waits(request), front.deadline():
        png = await front.decoders.to_png(await front.decoders.decode(file.data, framing), framing)
    return Response(png, media_type="image/png")
