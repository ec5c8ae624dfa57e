"""The same server as Ray Serve replicas. Scheduling, routing and scaling are Ray's."""

import os
import time
from collections.abc import Mapping
from typing import Any

from tripod.errors import UserError

_OPTIONS: dict[str, Any] = {"name": "tripod", "health_check_period_s": 5, "health_check_timeout_s": 10}
# By Ray's defaults a batch could not pass 5, and each proxy would queue without end what the replicas cannot take.
_ADMISSION = {"max_ongoing_requests": 64, "max_queued_requests": 256}
_RESOURCES = {"num_gpus": 0, "num_cpus": 1}
_SCALING = {"min_replicas": 1, "max_replicas": 4, "target_ongoing_requests": 32}
# Tripod restarts its own workers. Ray replaces the replica only when that has not helped.
_GRACE_SECONDS = 60

_services: list[Any] = []
"""A replica is a process of its own, so this holds the one service that its application built."""


def ray_app(args: Mapping[str, Any]) -> Any:
    """A Serve application builder. `args` are Tripod's settings, and Ray's that are named above."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # Takes effect if this process starts the cluster.
    try:
        from ray import serve
    except ImportError as error:
        raise UserError("Ray Serve is not installed; run: pip install 'tripod-server[ray]'") from error
    given = dict(args)
    resources = {key: float(given.pop(key, default)) for key, default in _RESOURCES.items()}
    scaling = {key: int(given.pop(key, default)) for key, default in _SCALING.items()}
    admission = {key: int(given.pop(key, default)) for key, default in _ADMISSION.items()}
    if given.get("allow_model_control"):
        raise UserError("model control would reach one replica only; change the Serve config and deploy it again")

    def build() -> Any:  # Ray pickles a ready application badly, and takes only a plain function in its place.
        return _application(given, bool(resources["num_gpus"]))

    class Replica:
        """One Ray Serve replica, whose health check tells Ray when to replace it."""

        def __init__(self) -> None:
            self._last_ready = time.monotonic()

        async def check_health(self) -> None:
            if (problem := _problem()) is None:
                self._last_ready = time.monotonic()
            elif problem[0] or time.monotonic() - self._last_ready > _GRACE_SECONDS:
                raise RuntimeError(problem[1])

    deployment = serve.deployment(serve.ingress(build)(Replica))
    return deployment.options(**_OPTIONS, **admission, autoscaling_config=scaling, ray_actor_options=resources).bind()


def _application(given: Mapping[str, Any], has_gpu: bool) -> Any:
    from fastapi import FastAPI

    from tripod.api.mounting import attach
    from tripod.config import load_settings
    from tripod.inference.service import Service

    # A CPU fallback would hide a dead GPU from Ray.
    defaults = {"ready": "primary"} if has_gpu else {}
    _services.append(Service(load_settings({**defaults, **given, "allow_model_control": False})))
    app = FastAPI(openapi_url=None)
    attach(app, "", _services[-1])
    return app


def _problem() -> tuple[bool, str] | None:
    """Returns None if the replica is ready. Otherwise returns whether it cannot recover, and the reason."""
    service = _services[-1]
    if service.front.is_ready:
        return None
    down = [state for state in service.supervisor.fleet.states.values() if state.phase not in ("ready", "unused")]
    reasons = "; ".join(f"{state.device.id} is {state.phase}: {state.reason}" for state in down)
    return not any(state.phase == "recovering" for state in down), reasons or "no model can answer"
