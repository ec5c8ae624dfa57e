"""Tripod's own routes for images: classify, embed, explain and preview."""

import orjson
from fastapi import APIRouter, Request, Response

from tripod.api import answers, parameters, schemas
from tripod.api.body import CancelOnDisconnect
from tripod.api.intake import Classified, call_of, classify_upload, device_headers, front_of, read_uploads, received
from tripod.api.openapi import BINARY, IMAGE_ERRORS, documented, for_images
from tripod.api.parameters import Parameters
from tripod.api.problems import json_response
from tripod.errors import RequestError
from tripod.inference import explain as masking
from tripod.inference import thumbnails
from tripod.inference.request import Unreadable

router = APIRouter(tags=["Images"])

_PNG = {"image/png": {"schema": BINARY}}


@router.post("/v1/classify", **documented(schemas.Classification, IMAGE_ERRORS, **for_images(parameters.CLASSIFY)))
async def classify(request: Request) -> Response:
    """Classify one or more images. The status is 200 if any succeeds; if none does, the first decides."""
    return await _rendered(request, await classify_upload(request, Parameters.of(request, parameters.CLASSIFY)))


@router.post("/v1/embed", **documented(schemas.Embeddings, IMAGE_ERRORS, **for_images(parameters.EMBED)))
async def embed(request: Request) -> Response:
    """A vector of unit length for each image: the features before a classifier's head, or a backbone's own."""
    done = await classify_upload(request, Parameters.of(request, parameters.EMBED), embed=True)
    return await _rendered(request, done)


async def _rendered(request: Request, done: Classified) -> Response:
    results = (result for _, result in done.rendered())
    body: dict[str, object] = {"model": done.model.name, "version": done.model.version}
    if done.warnings:
        body["warnings"] = done.warnings
    body["results"] = [answers.ITEMS] if done.is_large else list(results)
    if not done.is_large:
        return json_response(body)
    pieces = await answers.built(answers.around(body, map(orjson.dumps, results)))
    return answers.PacedResponse(pieces, "application/json", front_of(request).settings.request_timeout)


@router.post(
    "/v1/explain", **documented(schemas.Explanation, IMAGE_ERRORS, content=_PNG, **for_images(parameters.EXPLAIN))
)
async def explain(request: Request) -> Response:
    """Where in one image the model finds a class. It costs 65 images' work. Accept image/png for a picture."""
    front = front_of(request)
    ticket, (file, *more), given = await received(request, Parameters.of(request, parameters.EXPLAIN))
    options = given.output_options(front.settings.max_images)
    if more or len(options.regions) > 1:
        raise RequestError("bad_request", "this route takes one image and at most one region; send each by itself")
    if isinstance(file, Unreadable):
        raise file.error
    name = call_of(request).permit(given.text("model"))
    async with CancelOnDisconnect(request), front.holding(name, given.text("version"), ticket) as model:
        call_of(request).model = model.name, model.version
        pin = model.pin(given.text("device"))
        found = await masking.explain(front, model, file, options, given.text("class"), pin, ticket)
        headers = device_headers(model, found.answers)
        accepted = request.headers.get("accept", "")
        if "image/png" in accepted and "json" not in accepted.partition("image/png")[0]:
            async with front.deadline():
                png = await front.decoders.to_png(found.pixels, model.prepared.framing, found.heat)
            return Response(png, media_type="image/png", headers=headers)
    best = found.prediction
    body = schemas.Explanation(
        model=model.name,
        version=model.version,
        name=file.name,
        device=headers["Tripod-Device"],
        fallback=any(each.fallback for each in found.answers),
        prediction={"index": best[0], "label": best[1], "score": best[2]} if best else None,
        heat=found.heat,
    )
    if options.regions:
        body["region"] = list(options.regions[0])
    if warnings := [*given.warnings, *[f"{model.name} has no classes"] * ("class" in given.given and not best)]:
        body["warnings"] = warnings
    return json_response(body)


@router.post(
    "/v1/preview",
    response_class=Response,
    **documented(None, IMAGE_ERRORS, content=_PNG, **for_images(parameters.PREVIEW)),
)
async def preview(request: Request) -> Response:
    """The first image, or its first region, as the model sees it: upright, cropped and resized."""
    front, query = front_of(request), request.query_params
    model = await front.described(call_of(request).permit(query.get("model")), query.get("version"))
    framing, ticket = model.prepared.framing, call_of(request).enter()
    (file, *_), in_body = await read_uploads(request, ticket)
    if isinstance(file, Unreadable):
        raise file.error
    given = Parameters(["region"], {}).with_body(
        {**in_body, "region": query.getlist("region") or in_body.get("region")}
    )
    regions = given.output_options(front.settings.max_images).regions
    is_whole = _is_true("whole", str(query.get("whole", in_body.get("whole", False))))
    if is_whole and regions:
        raise RequestError("bad_request", "whole and region exclude each other; leave one out")
    ticket.admit(thumbnails.MOST_BYTES if is_whole else framing.size_bytes)
    async with CancelOnDisconnect(request), front.deadline():
        if is_whole:
            png, (width, height) = await thumbnails.thumbnail(front.decoders, file.data)
            return Response(png, media_type="image/png", headers={"Tripod-Image-Size": f"{width}x{height}"})
        pixels = await front.decoders.part(file.data, framing, regions[0] if regions else None)
        return Response(await front.decoders.to_png(pixels, framing), media_type="image/png")


def _is_true(name: str, text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise RequestError("bad_request", f"{name} is {text[:40]!r}; give true or false")
    return text.lower() == "true"
