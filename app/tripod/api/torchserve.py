"""TorchServe's inference API."""

from fastapi import APIRouter, Request, Response

from tripod.api import schemas
from tripod.api.intake import classify_upload, device_headers, front_of
from tripod.api.openapi import DEVICE_IN_QUERY, IMAGE_BODY, IMAGE_ERRORS, documented, parameter
from tripod.api.problems import json_response
from tripod.inference.request import Answer

router = APIRouter(tags=["TorchServe"])


@router.get("/ping", **documented(schemas.Status, protocol="torchserve", public=True, also=500))
async def ping(request: Request) -> Response:
    """Readiness."""
    if front_of(request).is_ready:
        return json_response(schemas.Status(status="Healthy"))
    return json_response(schemas.Status(status="Unhealthy"), 500)


async def predict(request: Request, model: str) -> Response:
    """The five best labels of one image, with their scores. The Tripod-Device header names the device."""
    done = await classify_upload(request, model, request.query_params.get("device"), 5, only_field=("data", "body"))
    (answer,) = done.results
    assert isinstance(answer, Answer) and isinstance(answer.outcome, tuple)
    scores: dict[str, float] = {}
    for index, score in zip(*answer.outcome, strict=True):
        label = done.model.prepared.labels[index]
        scores[f"{label} ({index})" if label in scores else label] = score  # ImageNet has two cranes.
    return json_response(scores, headers=device_headers([answer]))


_VERSION = parameter("version", "Ignored: one version of a model is served at a time.", "path")
for _path, _parameters in (("/predictions/{model}", []), ("/predictions/{model}/{version}", [_VERSION])):
    for _method in ("POST", "PUT"):
        router.add_api_route(
            _path,
            predict,
            methods=[_method],
            **documented(
                dict[str, float],
                IMAGE_ERRORS,
                "torchserve",
                parameters=[*_parameters, DEVICE_IN_QUERY],
                requestBody=IMAGE_BODY,
            ),
        )
