"""Tripod: an inference server for image classifiers. The names exported here are public; every submodule is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tripod.errors import RequestError, UserError

if TYPE_CHECKING:
    from tripod.api.mounting import mount
    from tripod.classifier import Classifier
    from tripod.client.clients import AsyncClient, Client
    from tripod.ray_data import RayClassifier
    from tripod.ray_serve import ray_app

__all__ = ["AsyncClient", "Classifier", "Client", "RayClassifier", "RequestError", "UserError", "mount", "ray_app"]

# Every decoder and worker imports this package, and needs none of these.
_HOMES = {
    "AsyncClient": "tripod.client.clients",
    "Client": "tripod.client.clients",
    "Classifier": "tripod.classifier",
    "mount": "tripod.api.mounting",
    "RayClassifier": "tripod.ray_data",
    "ray_app": "tripod.ray_serve",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tripod' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
