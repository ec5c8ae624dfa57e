"""Prometheus counters and histograms. Gauges are read from the service when they are asked for, in `api/metrics.py`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram

if TYPE_CHECKING:
    from tripod.serving.served import Placement

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.requests = Counter("tripod_requests", "HTTP requests", ["route", "status"], registry=registry)
        self.errors = Counter("tripod_errors", "Requests and images that failed", ["code"], registry=registry)
        self._images = Counter("tripod_images", "Images classified", ["model", "device"], registry=registry)
        self._fallbacks = Counter(
            "tripod_fallback_images", "Images classified by a fallback", ["model", "device"], registry=registry
        )
        self._batches = Histogram(
            "tripod_batch_size",
            "Images in a batch",
            ["model", "device"],
            registry=registry,
            buckets=(1, 2, 4, 8, 16, 32, 64, 128),
        )
        stages = Histogram("tripod_stage_seconds", "Time in each stage", ["stage"], registry=registry, buckets=_SECONDS)
        self.upload, self.decode, self.total = (stages.labels(stage) for stage in ("upload", "decode", "total"))
        self._queue, self._inference = stages.labels("queue"), stages.labels("inference")

    def batch(self, placement: "Placement", waits_seconds: Sequence[float], seconds: float) -> None:
        labels = placement.model.name, placement.host.device.id
        self._images.labels(*labels).inc(len(waits_seconds))
        self._fallbacks.labels(*labels).inc(len(waits_seconds) * placement.fallback)
        self._batches.labels(*labels).observe(len(waits_seconds))
        self._inference.observe(seconds)
        for wait_seconds in waits_seconds:
            self._queue.observe(wait_seconds)
