"""The rules of a load test: whether a server sustained a rate, which rate to try next, and whose limit was found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from tripod.client.load_generator import Timings

HIGHEST_RATE = 100_000
_CLOSE_ENOUGH = 1.06
_MOST_HALVINGS = 3
# A queue that adds more than this many seconds of waiting in each second is taken to grow without end.
_MOST_GROWTH = 0.05
_BUSY_CORE = 0.9

Verdict = Literal["sustained", "errors", "too slow", "falls behind"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """The outcome of one rate. The percentiles are those of the requests that succeeded, and None if none did.

    `client_limit` says why the load generator, and not the server, may have caused the verdict.
    """

    rate: float
    requests: int
    p50_ms: float | None
    p99_ms: float | None
    errors: int
    error_causes: Mapping[str, int]
    verdict: Verdict
    client_limit: str | None

    @classmethod
    def of(cls, rate: float, timings: Timings, most_p99_ms: float) -> Self:
        answered_ms = 1000 * _answered(timings.latencies_seconds)
        p50_ms, p99_ms = _percentile(answered_ms, 50), _percentile(answered_ms, 99)
        verdict: Verdict = "sustained"
        if timings.errors or p99_ms is None:
            verdict = "errors"
        elif p99_ms > most_p99_ms:
            verdict = "too slow"
        elif _queue_growth(timings.latencies_seconds, rate) > _MOST_GROWTH:
            verdict = "falls behind"
        return cls(
            rate=rate,
            requests=len(timings.latencies_seconds),
            p50_ms=p50_ms,
            p99_ms=p99_ms,
            errors=timings.errors.total(),
            error_causes=dict(timings.errors),
            verdict=verdict,
            client_limit=None if verdict == "sustained" else _client_limit(timings, p99_ms),
        )


def _answered(latencies: Sequence[float]) -> np.ndarray:
    return np.extract(~np.isnan(latencies), latencies)


def _percentile(values: np.ndarray, percent: int) -> float | None:
    """Return the value that `percent` of the values do not exceed. It is one that was measured, never interpolated."""
    return float(np.percentile(values, percent, method="inverted_cdf")) if len(values) else None


def _queue_growth(latencies_seconds: Sequence[float], rate: float) -> float:
    """Return the seconds of waiting that the server's queue gained in each second, late in a run.

    A short run above the capacity can end before the queue is long enough to break the limit on latency. So the
    quickest request of the last fifth is compared with that of the middle fifth: a pause or a large image delays only
    some requests, but a growing queue delays them all.
    """
    if not (fifth := len(latencies_seconds) // 5):
        return 0
    middle, last = latencies_seconds[-3 * fifth : -2 * fifth], latencies_seconds[-fifth:]
    return (min(last) - min(middle)) / (2 * fifth / rate)


def _client_limit(timings: Timings, p99_ms: float | None) -> str | None:
    if timings.lacked_connections:
        return "it could open no more connections"
    if timings.cpu_share > _BUSY_CORE and len(timings.lags_seconds) > 1:
        return "it used all of its core"
    lag_ms = 1000 * (_percentile(np.asarray(timings.lags_seconds), 99) or 0)
    if not timings.errors and p99_ms and 2 * lag_ms > p99_ms:
        return f"it sent requests up to {lag_ms:.0f} ms late"
    return None


def capacity(steps: Sequence[Step]) -> float:
    """Return the highest rate that was sustained, or 0."""
    return max((step.rate for step in steps if step.verdict == "sustained"), default=0)


def lowest_failure(steps: Sequence[Step]) -> Step | None:
    """Return the step that bounds the capacity from above, if any rate has failed."""
    return min((step for step in steps if step.verdict != "sustained"), key=lambda step: step.rate, default=None)


def rounded(rate: float) -> float:
    """Return a rate with three significant digits, which is as many as a load test can tell."""
    return float(f"{min(rate, HIGHEST_RATE):.3g}")


def next_rate(steps: Sequence[Step]) -> float | None:
    """Return the rate to try after `steps`, or None when the capacity is known.

    The rate doubles until one fails, and then closes in on the boundary. If the first rate fails, it is halved.
    """
    sustained, failure = capacity(steps), lowest_failure(steps)
    if not failure:
        return rounded(2 * sustained) if sustained < HIGHEST_RATE else None
    if not sustained:
        return rounded(failure.rate / 2) if len(steps) <= _MOST_HALVINGS else None
    return rounded((sustained * failure.rate) ** 0.5) if failure.rate > _CLOSE_ENOUGH * sustained else None
