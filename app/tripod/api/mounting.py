"""Tripod inside someone else's FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette

from tripod.api.app import create_app
from tripod.config import load_settings
from tripod.errors import UserError
from tripod.inference.service import Service


def mount(app: Starlette, path: str = "/tripod", **settings: Any) -> None:
    """Serves all of Tripod's routes below `path`, starting and stopping with `app`. `settings` mirror the flags."""
    attach(app, path, Service(load_settings(settings)))


def attach(app: Starlette, path: str, service: Service) -> None:
    if service.front.settings.grpc_port is not None:
        raise UserError("only `tripod serve` opens a gRPC port; leave grpc_port out")
    app.mount(path, create_app(service.front))
    own_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(application: Any) -> AsyncIterator[Any]:
        async with service, own_lifespan(application) as state:
            yield state

    app.router.lifespan_context = lifespan
