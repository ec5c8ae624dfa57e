"""The routes for health, devices and models. None waits for a device, except those that load and unload."""

from fastapi import APIRouter, Request, Response

from tripod.api import reports, schemas
from tripod.api.intake import call_of, front_of
from tripod.api.openapi import CONTROL_ERRORS, MODEL_ERRORS, VERSION_IN_QUERY, documented
from tripod.api.problems import json_response
from tripod.errors import RequestError
from tripod.supervisor.fronts import SupervisorHandle

router = APIRouter(tags=["Health, devices and models"])


def control_of(request: Request) -> SupervisorHandle:
    """Return the supervisor, for a request that loads or unloads a model.

    A request from another site's page is refused. Browsers send a cross-site POST without asking, so any page could
    otherwise unload a local server's models.
    """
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
    """The server's status: ok, degraded or down. A degraded server answers, but a device or a model has failed."""
    body = await reports.health(call_of(request))
    return json_response(body, 503 if body["status"] == "down" else 200)


@router.get("/v1/devices", **documented(schemas.Devices))
async def devices(request: Request) -> Response:
    """Every device, used or not."""
    server_snapshot = await front_of(request).supervisor.server_snapshot()
    return json_response(schemas.Devices(devices=reports.devices(server_snapshot, call_of(request).routes)))


@router.get("/v1/models", **documented(schemas.Models))
async def models(request: Request) -> Response:
    """Every model, in memory or not, and what else the served folders hold."""
    front = front_of(request)
    waiting = any(not model.default.key for model in front.routes.models.values())
    on_disk = await front.supervisor.imported() if waiting and front.routes.started else []
    return json_response(reports.models(call_of(request).routes, on_disk))


@router.get("/v1/models/{name}", **documented(schemas.Model, MODEL_ERRORS, parameters=[VERSION_IN_QUERY]))
async def model(request: Request, name: str) -> Response:
    """One model's versions and state, and the input, recipe and devices of one of them."""
    front, version, served = front_of(request), request.query_params.get("version"), None
    call_of(request).permit(name)
    try:
        served = await front.described(name, version)
    except RequestError as error:
        if error.code != "model_unavailable":
            raise
    return json_response(reports.model(front.routes.model(name), served.version if served else version, served))


@router.post("/v1/models/{name}/load", **documented(schemas.Model, CONTROL_ERRORS, parameters=[VERSION_IN_QUERY]))
async def load(request: Request, name: str) -> Response:
    """Load a model as its files are now, and make that version the default. Needs --allow-model-control."""
    served = await control_of(request).load(call_of(request).permit_control(name), request.query_params.get("version"))
    return json_response(reports.model(front_of(request).routes.model(name), served.version, served))


@router.post("/v1/models/{name}/unload", **documented(schemas.Unloaded, CONTROL_ERRORS))
async def unload(request: Request, name: str) -> Response:
    """Finish a model's accepted work and free its memory. Needs --allow-model-control."""
    await control_of(request).unload(call_of(request).permit_control(name))
    return json_response(schemas.Unloaded(name=name))
