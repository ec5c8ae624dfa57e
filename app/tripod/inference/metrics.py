"""One front's Prometheus counters and histograms. `api/metrics.py` shows their sums over all fronts."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric

from tripod.inference.label_counts import FAMILY, LabelCounts
from tripod.inference.request import Answer
from tripod.supervisor.fronts import MetricsSnapshot, Series

DECODER_RESTARTS: Series = ("tripod_decoder_restarts", "tripod_decoder_restarts_total", ())
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    """The Prometheus counters and histograms of one front, since it started."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self.requests = cache(
            Counter("tripod_requests", "HTTP requests", ["route", "status"], registry=registry).labels
        )
        self._errors = Counter("tripod_errors", "Requests and images that failed", ["code"], registry=registry)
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
        jpegs = Counter("tripod_device_jpegs", "JPEGs sent to a device undecoded", ["outcome"], registry=registry)
        self.jpegs_decoded, self.jpegs_returned = jpegs.labels("decoded"), jpegs.labels("returned")
        self._labelled = cache(self._label)
        model = ["model", "version"]
        self._model_requests = cache(
            Counter("tripod_model_requests", "Requests for a model", [*model, "status"], registry=registry).labels
        )
        self._model_errors = Counter(
            "tripod_model_errors", "A model's requests and images that failed", [*model, "code"], registry=registry
        )
        self._model_seconds = cache(
            Histogram(
                "tripod_model_request_seconds", "Time for an answer", model, registry=registry, buckets=_SECONDS
            ).labels
        )
        # A dict counts labels several times as fast, so this Counter only describes the family.
        Counter(FAMILY, "Results by best label; an empty one is none of these", [*model, "label"], registry=registry)
        self.labels = LabelCounts()
        self.dropped_lines = Counter(
            "tripod_prediction_log_dropped_lines", "Lines that the prediction log could not take", registry=registry
        )
        self._statistics: defaultdict[tuple[str, str, str], float] = defaultdict(float)
        self._latest: dict[tuple[str, str], float] = {}

    def error(self, code: str, model: tuple[str, str] | None) -> None:
        self._errors.labels(code).inc()
        if model:
            self._model_errors.labels(*model, code).inc()

    def model_request(self, name: str, version: str, status: int, seconds: float) -> None:
        self._model_requests(name, version, status).inc()
        self._latest[name, version] = time.time()
        outcome = "success" if status == 200 else "fail"
        self._statistics[name, version, outcome] += 1
        self._statistics[name, version, f"{outcome} seconds"] += seconds
        if status == 200:
            self._model_seconds(name, version).observe(seconds)

    def computed(self, name: str, version: str, answers: Sequence[Answer]) -> None:
        """Add one request's images and times to the statistics. Its images run concurrently, so the slowest counts."""
        sums = self._statistics
        sums[name, version, "images"] += len(answers)
        sums[name, version, "queue seconds"] += max(each.waited_seconds for each in answers)
        sums[name, version, "compute seconds"] += max(each.batch_seconds for each in answers)

    def _label(self, model: str, device: str) -> tuple[Counter, Counter, Histogram]:
        labels = model, device
        return self._images.labels(*labels), self._fallbacks.labels(*labels), self._batches.labels(*labels)

    def answered(self, model: str, device: str, waits_seconds: Sequence[float], *, fallback: bool) -> None:
        images, fallbacks, _ = self._labelled(model, device)
        images.inc(len(waits_seconds))
        if fallback:
            fallbacks.inc(len(waits_seconds))
        for wait_seconds in waits_seconds:
            self._queue.observe(wait_seconds)

    def batch(self, model: str, version: str, device: str, size: int, seconds: float) -> None:
        self._labelled(model, device)[2].observe(size)
        self._inference.observe(seconds)
        self._statistics[model, version, f"batches of {size}"] += 1
        self._statistics[model, version, f"batches of {size} seconds"] += seconds

    def metrics_snapshot(self, decoder_restarts: int, waiting: Mapping[str, int]) -> MetricsSnapshot:
        counts: dict[Series, float] = {DECODER_RESTARTS: decoder_restarts, **self.labels.series()}
        created: dict[Series, float] = {}
        for family in self._registry.collect():
            for sample in family.samples:
                series = family.name, sample.name, tuple(sample.labels.items())
                (created if sample.name.endswith("_created") else counts)[series] = sample.value
        return MetricsSnapshot(
            counts=counts,
            created=created,
            waiting=waiting,
            statistics=dict(self._statistics),
            latest=dict(self._latest),
        )

    def families(self, metrics_snapshot: MetricsSnapshot) -> Iterator[Metric]:
        """Yield this front's metric families, with their values replaced by those of the given snapshot."""
        for family in self._registry.collect():
            family.samples = []
            for (name, sample, labels), value in (*metrics_snapshot.counts.items(), *metrics_snapshot.created.items()):
                if name == family.name:
                    family.add_sample(sample, dict(labels), value)
            yield family


def images_on(device_id: str, metrics_snapshot: MetricsSnapshot) -> int:
    counts = metrics_snapshot.counts.items()
    return int(sum(n for (name, _, labels), n in counts if name == "tripod_images" and ("device", device_id) in labels))
