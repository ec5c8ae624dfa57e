"""Health, devices and models. Nothing here waits for a device, except loading and unloading."""

from fastapi import APIRouter, Request, Response

from tripod.api import reports, schemas
from tripod.api.intake import front_of
from tripod.api.openapi import CONTROL_ERRORS, MODEL_ERRORS, documented
from tripod.api.problems import json_response
from tripod.devices.fronts import SupervisorHandle
from tripod.errors import RequestError

router = APIRouter(tags=["Health, devices and models"])


def control_of(request: Request) -> SupervisorHandle:
    """Browsers send a cross-site POST without asking, so any page could otherwise unload a local server's models."""
    origins = front_of(request).settings.cors_origin
    foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if foreign and "*" not in origins and request.headers.get("origin") not in origins:
        raise RequestError("forbidden", "a page of another site may not control models; add it with --cors-origin")
    return front_of(request).supervisor


@router.get("/health/live", **documented(schemas.Status, public=True))
async def live() -> Response:
    """200 while the server runs, also during loading."""
    return json_response(schemas.Status(status="live"))


@router.get("/health/ready", **documented(schemas.Status, public=True, also=503))
async def ready(request: Request) -> Response:
    """200 while the server should be sent traffic."""
    if front_of(request).is_ready:
        return json_response(schemas.Status(status="ready"))
    return json_response(schemas.Status(status="not ready"), 503)


@router.get("/health", **documented(schemas.Health, also=503))
async def health(request: Request) -> Response:
    """`degraded` is ready, but a wanted device is not, or a model is missing from one."""
    body = await reports.health(front_of(request))
    return json_response(body, 503 if body["status"] == "down" else 200)


@router.get("/v1/devices", **documented(schemas.Devices))
async def devices(request: Request) -> Response:
    """Every device, used or not."""
    front = front_of(request)
    return json_response(schemas.Devices(devices=reports.devices(await front.supervisor.census(), front.routes)))


@router.get("/v1/models", **documented(schemas.Models))
async def models(request: Request) -> Response:
    """Every model that is served."""
    return json_response(schemas.Models(models=[*map(reports.model, front_of(request).routes.models.values())]))


@router.get("/v1/models/{name}", **documented(schemas.Model, MODEL_ERRORS))
async def model(request: Request, name: str) -> Response:
    """One model's input, recipe and devices."""
    front = front_of(request)
    return json_response(reports.model(front.routes.models.get(name) or front.model(name)))


@router.post("/v1/models/{name}/load", **documented(schemas.Model, CONTROL_ERRORS))
async def load(request: Request, name: str) -> Response:
    """Load a model from the served folder, or replace it with what is there now. Needs --allow-model-control."""
    return json_response(reports.model(await control_of(request).load(name)))


@router.post("/v1/models/{name}/unload", **documented(schemas.Unloaded, CONTROL_ERRORS))
async def unload(request: Request, name: str) -> Response:
    """Finish a model's accepted work and free its memory. Needs --allow-model-control."""
    await control_of(request).unload(name)
    return json_response(schemas.Unloaded(name=name))
