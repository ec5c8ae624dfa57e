"""The `/metrics` route, which gives Prometheus the sums over all fronts and the state of devices and models."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tripod.api.intake import call_of, front_of
from tripod.api.openapi import documented
from tripod.errors import Code
from tripod.inference.front import Front
from tripod.inference.keys import ANYONE, Key
from tripod.inference.metrics import DECODER_RESTARTS
from tripod.supervisor.fronts import Series, ServerSnapshot

router = APIRouter(tags=["Health, devices and models"])

# `rate` sees only the change between two scrapes, so a series that began with its first burst would hide that burst.
_NO_ERRORS: dict[Series, float] = {
    ("tripod_errors", "tripod_errors_total", (("code", code),)): 0 for code in get_args(Code)
}


class ServerCollector(Collector):
    """A Prometheus collector for one snapshot of the whole server's metrics, as far as `key` may see them."""

    def __init__(self, front: Front, server_snapshot: ServerSnapshot, key: Key = ANYONE) -> None:
        self._front, self._server_snapshot, self._key = front, server_snapshot, key

    def collect(self) -> Iterator[Metric]:
        for family in self._families():
            family.samples = [
                each for each in family.samples if "model" not in each.labels or self._key.allows(each.labels["model"])
            ]
            yield family

    def _families(self) -> Iterator[Metric]:
        front, server_snapshot, metrics_snapshot = (
            self._front,
            self._server_snapshot,
            self._server_snapshot.metrics_snapshot,
        )
        yield from front.metrics.families(replace(metrics_snapshot, counts={**_NO_ERRORS, **metrics_snapshot.counts}))
        yield GaugeMetricFamily("tripod_ready", "1 while /health/ready answers 200", front.is_ready)
        yield GaugeMetricFamily("tripod_admitted_requests", "Requests being worked on", front.admission.requests)
        yield GaugeMetricFamily("tripod_admitted_bytes", "Bytes that they hold", front.admission.size_bytes)
        yield CounterMetricFamily(
            DECODER_RESTARTS[0], "Decoders replaced", metrics_snapshot.counts.get(DECODER_RESTARTS, 0)
        )
        yield CounterMetricFamily("tripod_front_restarts", "Fronts replaced", server_snapshot.fronts_replaced)
        depth = GaugeMetricFamily("tripod_queue_depth", "Decoded images waiting for a device", labels=["model"])
        standby = GaugeMetricFamily("tripod_on_fallback", "1 while only a fallback can answer", labels=["model"])
        for name, model in front.routes.models.items():
            depth.add_metric([name], metrics_snapshot.waiting.get(name, 0))
            standby.add_metric([name], model.default.state == "ready" and not model.default.on_primary)
        up = GaugeMetricFamily("tripod_device_up", "1 while a wanted device is ready", labels=["device"])
        restarts = CounterMetricFamily("tripod_worker_restarts", "Workers replaced", labels=["device"])
        used = GaugeMetricFamily("tripod_device_memory_used_bytes", "Memory in use", labels=["device"])
        limit = GaugeMetricFamily("tripod_device_memory_limit_bytes", "The memory budget", labels=["device"])
        sensors = GaugeMetricFamily("tripod_device_sensor", "What the driver reports", labels=["device", "sensor"])
        for each in server_snapshot.devices:
            name = each.device.id
            if each.phase != "unused":
                up.add_metric([name], each.phase == "ready")
                restarts.add_metric([name], each.restarts)
            if each.status:
                used.add_metric([name], each.status.memory.used_bytes)
                limit.add_metric([name], each.status.memory.limit_bytes)
                for sensor, value in each.status.sensors.items():
                    sensors.add_metric([name, sensor], value)
        yield from (depth, standby, up, restarts, used, limit, sensors)
        yield from self._of_versions()

    def _of_versions(self) -> Iterator[Metric]:
        routes, labels = self._front.routes, ["model", "version"]
        loaded = GaugeMetricFamily("tripod_model_loaded", "1 while it is in memory and can answer", labels=labels)
        failed = GaugeMetricFamily("tripod_model_failed", "1 while its files cannot be served", labels=labels)
        default = GaugeMetricFamily("tripod_model_default", "1 for a model's default version", labels=labels)
        loads = CounterMetricFamily("tripod_model_loads", "Times that it was loaded", labels=labels)
        evictions = CounterMetricFamily(
            "tripod_model_evictions", "Evictions, to free memory or for being idle", labels=labels
        )
        for name, model in routes.models.items():
            for number, each in model.versions.items():
                loaded.add_metric([name, number], each.state == "ready")
                failed.add_metric([name, number], each.failure is not None)
                default.add_metric([name, number], number == model.default.version)
                loads.add_metric([name, number], self._server_snapshot.moves.get(("load", name, number), 0))
                evictions.add_metric([name, number], self._server_snapshot.moves.get(("eviction", name, number), 0))
        yield from (loaded, failed, default, loads, evictions)
        yield GaugeMetricFamily("tripod_skipped_entries", "What the folders hold that is no model", len(routes.skipped))


@router.get("/metrics", response_class=PlainTextResponse, **documented(None))
async def metrics(request: Request) -> Response:
    """The server's metrics, in Prometheus's text format."""
    front = front_of(request)
    text = generate_latest(ServerCollector(front, await front.supervisor.server_snapshot(), call_of(request).key))
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
