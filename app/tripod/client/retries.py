"""Decides whether a client sends a request again, and after what pause."""

import random
import time
from email.utils import parsedate_to_datetime

import httpx

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 2


def is_passing(status: int, code: str | None, *, has_retry_after: bool) -> bool:
    """Return whether a refusal may end by itself. `code` is Tripod's, and is None in a proxy's own response."""
    if code is None:
        return status in (429, 502, 503, 504)
    return status in (429, 503) and has_retry_after


def asked_seconds(headers: httpx.Headers) -> float:
    """Return the pause that `Retry-After` asks for, as a number or a date, or 0 if it asks for none."""
    value = headers.get("retry-after", "")
    try:
        return float(value) if value.isdecimal() else max(0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0


def pause_seconds(attempt: int, least_seconds: float) -> float:
    """Return the pause after a failed attempt, counted from 0. It is random, so that clients do not return together."""
    backoff: float = min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 16), _LONGEST_BACKOFF_SECONDS)
    return max(least_seconds, backoff) * random.uniform(1, 1.5)
