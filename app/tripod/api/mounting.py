"""Mounts Tripod's routes inside another FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette

from tripod.api import tracing
from tripod.api.app import create_app
from tripod.config import load_settings
from tripod.errors import UserError
from tripod.inference import prediction_log
from tripod.inference.keys import read_keys
from tripod.inference.service import Service


def mount(app: Starlette, path: str = "/tripod", **settings: Any) -> None:
    """Serves all of Tripod's routes below `path`, starting and stopping with `app`. `settings` mirror the flags."""
    attach(app, path, Service(load_settings(settings)))


def attach(app: Starlette, path: str, service: Service) -> None:
    if service.front.settings.grpc_port is not None:
        raise UserError("only `tripod serve` opens a gRPC port; leave grpc_port out")
    front, log_path = service.front, service.front.settings.prediction_log
    front.keys = read_keys(front.settings)
    if log_path:
        prediction_log.check(log_path)
    app.mount(path, create_app(front))
    own_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(application: Any) -> AsyncIterator[Any]:
        if log_path:
            front.prediction_log = prediction_log.PredictionLog(log_path, front.metrics.dropped_lines.inc)
        try:
            async with service, own_lifespan(application) as state:
                yield state
        finally:
            if front.prediction_log:
                await front.prediction_log.close()
            await tracing.flush()

    app.router.lifespan_context = lifespan
