"""`/metrics`."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tripod.api.intake import service_of
from tripod.api.openapi import documented
from tripod.serving import reports
from tripod.serving.service import Service

router = APIRouter(tags=["Health, devices and models"])


class Gauges(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service = self._service
        yield GaugeMetricFamily("tripod_ready", "1 while /health/ready answers 200", reports.is_ready(service))
        yield GaugeMetricFamily("tripod_admitted_requests", "Requests being worked on", service.admission.requests)
        yield GaugeMetricFamily("tripod_admitted_bytes", "Bytes that they hold", service.admission.size_bytes)
        yield CounterMetricFamily("tripod_decoder_restarts", "Decoders replaced", service.decoders.restarts)
        depth = GaugeMetricFamily("tripod_queue_depth", "Decoded images waiting for a device", labels=["model"])
        standby = GaugeMetricFamily("tripod_on_fallback", "1 while only a fallback can answer", labels=["model"])
        for model in service.models.values():
            depth.add_metric([model.name], len(model.queue))
            standby.add_metric([model.name], model.ready and not model.on_primary)
        up = GaugeMetricFamily("tripod_device_up", "1 while a wanted device is ready", labels=["device"])
        restarts = CounterMetricFamily("tripod_worker_restarts", "Workers replaced", labels=["device"])
        used = GaugeMetricFamily("tripod_device_memory_used_bytes", "Memory in use", labels=["device"])
        limit = GaugeMetricFamily("tripod_device_memory_limit_bytes", "The memory budget", labels=["device"])
        sensors = GaugeMetricFamily("tripod_device_sensor", "What the driver reports", labels=["device", "sensor"])
        for name, host in service.fleet.hosts.items():
            if host.state != "unused":
                up.add_metric([name], host.state == "ready")
                restarts.add_metric([name], host.restarts)
            if host.status:
                used.add_metric([name], host.status.memory.used_bytes)
                limit.add_metric([name], host.status.memory.limit_bytes)
                for sensor, value in host.status.sensors.items():
                    sensors.add_metric([name, sensor], value)
        yield from (depth, standby, up, restarts, used, limit, sensors)


@router.get("/metrics", response_class=PlainTextResponse, **documented(None))
async def metrics(request: Request) -> Response:
    """Prometheus text."""
    text = generate_latest(service_of(request).metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
