"""Switches traces on if OpenTelemetry's variables name a collector. Only then is its SDK imported."""

import asyncio
import logging
import os
import threading
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from tripod.api.spans import Tracer

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 3


def _otlp(environment: Mapping[str, str], setting: str) -> tuple[str, str]:
    """Return the name and value of the variable that holds one of the exporter's settings. That for traces wins."""
    name = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    name = name if environment.get(name) else f"OTEL_EXPORTER_OTLP_{setting}"
    return name, environment.get(name, "").strip()


def _exporters(environment: Mapping[str, str]) -> list[str]:
    return [each.strip() for each in (environment.get("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")]


def is_asked_for(environment: Mapping[str, str]) -> bool:
    """Return whether the variables ask for traces. There is no default collector, so they must name one."""
    is_disabled = environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return bool(_otlp(environment, "ENDPOINT")[1]) and not is_disabled and _exporters(environment) != ["none"]


def check(environment: Mapping[str, str]) -> None:
    """Raises `ValueError`, with the remedy, if the variables ask for something that Tripod cannot send."""
    if "otlp" not in _exporters(environment):
        raise ValueError(f"OTEL_TRACES_EXPORTER is {environment['OTEL_TRACES_EXPORTER']!r}; set it to otlp, or to none")
    name, protocol = _otlp(environment, "PROTOCOL")
    if protocol.lower() not in ("", "http/protobuf"):
        raise ValueError(f"{name} is {protocol!r}; set it to http/protobuf, and use the collector's HTTP port, 4318")
    name, endpoint = _otlp(environment, "ENDPOINT")
    if (url := urlsplit(endpoint)).scheme not in ("http", "https") or not url.hostname:
        raise ValueError(f"{name} is no HTTP URL; give one such as http://collector:4318")


@cache
def tracer() -> "Tracer | None":
    """Return this process's tracer, or None if traces are off.

    Variables that cannot be followed give a warning and no error. A cluster may set them for all of its pods, and a
    server must not stop answering for the sake of its traces.
    """
    if not is_asked_for(os.environ):
        return None
    try:
        check(os.environ)
        from tripod.api.spans import Tracer

        return Tracer()
    except ImportError:
        remedy = "run: pip install 'tripod-server[otel]', or set OTEL_SDK_DISABLED=true"
        log.warning("Traces are off, because OpenTelemetry's SDK or its OTLP exporter is not installed; %s", remedy)
    except ValueError as error:
        log.warning("Traces are off, because of OpenTelemetry's variables: %s", error)
    return None


async def flush() -> None:
    """Send the spans that are still waiting, as a server stops. A silent collector delays that only briefly."""
    if found := tracer():
        # The SDK takes no time limit, and the process would wait at its exit for one of the event loop's threads.
        sender = threading.Thread(target=found.flush, name="tripod-spans", daemon=True)
        sender.start()
        await asyncio.to_thread(sender.join, _FLUSH_SECONDS)
        if sender.is_alive():
            log.warning("The last spans are lost, because the collector did not take them within %d s", _FLUSH_SECONDS)
