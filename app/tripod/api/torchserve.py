"""The routes of TorchServe's inference API."""

from fastapi import APIRouter, Request, Response

from tripod.api import schemas
from tripod.api.intake import call_of, classify_upload, device_headers, front_of
from tripod.api.openapi import IMAGE_ERRORS, documented, for_images, parameter
from tripod.api.parameters import Parameters
from tripod.api.problems import json_response
from tripod.errors import RequestError
from tripod.inference.request import Answer

router = APIRouter(tags=["TorchServe"])

_PAGE = 100


@router.get("/ping", **documented(schemas.Status, protocol="torchserve", public=True, also=500))
async def ping(request: Request) -> Response:
    """200 while the server should be sent traffic."""
    if front_of(request).is_ready:
        return json_response(schemas.Status(status="Healthy"))
    return json_response(schemas.Status(status="Unhealthy"), 500)


@router.get(
    "/models",
    **documented(
        schemas.TorchServeModels,
        ("bad_request",),
        "torchserve",
        parameters=[
            parameter("limit", "The most models to give.", type="integer", minimum=1, default=_PAGE),
            parameter("next_page_token", "From the answer before.", type="integer", minimum=0),
        ],
    ),
)
async def models(request: Request) -> Response:
    """The models that can answer, by name."""
    limit, start = (request.query_params.get(*each) for each in (("limit", str(_PAGE)), ("next_page_token", "0")))
    if not all(each.isascii() and each.isdecimal() and len(each) < 100 for each in (limit, start)) or not int(limit):
        raise RequestError("bad_request", "limit must be a whole number above 0, and next_page_token as it was given")
    names = sorted(name for name, model in call_of(request).routes.models.items() if model.default.answers)
    end = int(start) + int(limit)
    body = schemas.TorchServeModels(models=[{"modelName": name, "modelUrl": name} for name in names[int(start) : end]])
    if end < len(names):
        body["nextPageToken"] = str(end)
    return json_response(body)


async def predict(request: Request, model: str) -> Response:
    """The five best labels of one image, with their scores. Headers name the device and the version."""
    call_of(request).permit(model)
    # An archive's version, such as 2.0, is in no folder's name unless someone has put it there.
    version = request.path_params.get("version") if front_of(request).routes.model(model).numbered else None
    given = {"version": version and version.removesuffix(".0"), "device": request.query_params.get("device")}
    parameters = Parameters(("model", *given), {"model": model}).with_body(given)
    done = await classify_upload(request, parameters, only_field=("data", "body"))
    answer = done.files[0].results[0].result
    assert isinstance(answer, Answer) and isinstance(answer.outcome, tuple)
    scores: dict[str, float] = {}
    for index, score in zip(*answer.outcome, strict=True):
        label = done.labels[index]
        scores[f"{label} ({index})" if label in scores else label] = score  # ImageNet has two cranes.
    return json_response(scores, headers=device_headers(done.model, [answer]))


_IMAGE = for_images(["device"])
_VERSION = parameter("version", "A version folder's name, with or without .0. Ignored if the model has none.", "path")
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
                parameters=[*_parameters, *_IMAGE["parameters"]],
                requestBody=_IMAGE["requestBody"],
            ),
        )
