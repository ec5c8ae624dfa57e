"""Makes OpenTelemetry spans of the sampled requests, by its conventions for HTTP and RPC, and has them exported."""

import os
import random
import time
from collections.abc import Mapping
from http import HTTPMethod
from importlib.metadata import version
from typing import Any

from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision
from opentelemetry.trace import Span, SpanKind, StatusCode, format_trace_id, get_current_span, set_span_in_context
from opentelemetry.trace import Tracer as SpanFactory
from starlette.types import Scope

from tripod.api.calls import CLIENT_LEFT, Call
from tripod.inference.traces import CURRENT, Trace
from tripod.text import printable

_MOST_CHARACTERS = 1000
# By the conventions, the other statuses are the client's fault and no error of the server's span.
_GRPC_ERRORS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")


class Tracer:
    """Decides which requests are traced, and owns the thread that exports their spans.

    The SDK does much of a span's work before it asks its sampler. So the sampler is asked here first, and a request
    that it drops never reaches the SDK. The provider is Tripod's own, so an application that mounts Tripod keeps its.
    """

    def __init__(self) -> None:
        own_version = version("tripod-server")
        resource = Resource.create({"service.version": own_version, "process.pid": os.getpid()})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "tripod"}))
        self._sampler = TracerProvider(resource=resource, shutdown_on_exit=False).sampler  # As the variables say.
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._factory = self._provider.get_tracer("tripod", own_version)
        self._propagator = propagate.get_global_textmap()
        self._fields = {name.lower().encode(): name for name in self._propagator.fields}

    def begin(self, call: Call, headers: Mapping[bytes, bytes]) -> "RequestSpan | None":
        """Start to trace the request that the running task serves. Returns None if it is not sampled.

        Its parent is the span of an application that has mounted Tripod, or else the one that its headers name.
        """
        context, parent = None, get_current_span().get_span_context()
        if not parent.is_valid and (given := self._fields.keys() & headers.keys()):
            context = self._propagator.extract({self._fields[name]: headers[name].decode("latin-1") for name in given})
            parent = get_current_span(context).get_span_context()
        if parent.is_valid:
            call.trace_id = format_trace_id(parent.trace_id)
        trace_id = parent.trace_id or random.getrandbits(64)  # Without a parent, a sampler needs only a random number.
        if self._sampler.should_sample(context, trace_id, "").decision is not Decision.RECORD_AND_SAMPLE:
            CURRENT.set(None)  # A task can inherit the variable from the connection's previous request.
            return None
        span = self._factory.start_span("request", context, SpanKind.SERVER)
        call.trace_id = format_trace_id(span.get_span_context().trace_id)
        return RequestSpan(self._factory, span, call)

    def flush(self) -> None:
        """Export the waiting spans, and block until that has succeeded or failed."""
        self._provider.force_flush()


class RequestSpan:
    """The span of one sampled request. The spans of its stages are made when it ends, after its response is sent."""

    def __init__(self, factory: SpanFactory, span: Span, call: Call) -> None:
        self._factory, self._span, self._call, self._trace = factory, span, call, Trace()
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        CURRENT.set(self._trace)

    def end_http(self, scope: Scope, method: str) -> None:
        CURRENT.set(None)
        status, is_known = self._call.status, method in HTTPMethod.__members__
        route = getattr(scope.get("route"), "path", None)
        route = route and scope.get("root_path", "") + route
        attributes = {
            "http.request.method": method if is_known else "_OTHER",
            "http.route": route,
            "http.response.status_code": None if status == CLIENT_LEFT else status,
            "url.scheme": scope.get("scheme", "http"),
            "url.path": scope["path"],
        }
        name = " ".join(filter(None, [method if is_known else "HTTP", route]))
        self._end(name, attributes, str(status) if status >= 500 else None)

    def end_grpc(self, path: str, status: str) -> None:
        """End the span of the gRPC method at `path`. `status` is the name of its status code, such as `OK`."""
        attributes = {"rpc.system.name": "grpc", "rpc.method": path[1:], "rpc.status_code": status}
        self._end(path[1:], attributes, status if status in _GRPC_ERRORS else None)

    def _end(self, name: str, attributes: dict[str, Any], error_type: str | None) -> None:
        call, trace, ended_ns = self._call, self._trace, self._epoch_ns + time.monotonic_ns()
        model = dict(zip(("tripod.model", "tripod.version"), call.model or (), strict=False))
        code, detail = call.error or ("client_left" if call.status == CLIENT_LEFT else None, "")
        attributes |= model | {
            "tripod.request_id": call.id,
            "tripod.key": call.key.name,
            "tripod.error": code,
            "tripod.device": ",".join(trace.devices) or None,
            "tripod.fallback": any(trace.devices.values()) if trace.devices else None,
            "tripod.retries": trace.retries or None,
            "tripod.dropped_spans": trace.dropped or None,
        }
        context = set_span_in_context(self._span)
        for stage in trace.stages:
            span = self._factory.start_span(stage.name, context, start_time=self._nanoseconds(stage.started))
            _finish(span, model | stage.attributes, stage.error, self._nanoseconds(stage.ended))
        self._span.update_name(name)
        _finish(self._span, attributes, (error_type, detail) if error_type else None, ended_ns)

    def _nanoseconds(self, monotonic_seconds: float) -> int:
        return self._epoch_ns + round(monotonic_seconds * 1e9)


def _finish(span: Span, attributes: Mapping[str, Any], error: tuple[str, str] | None, ended_ns: int) -> None:
    """Give a span its attributes and any error, and end it. Attributes that are None are left out."""
    span.set_attributes({k: _text(v) if isinstance(v, str) else v for k, v in attributes.items() if v is not None})
    if error:
        span.set_attribute("error.type", error[0])
        span.set_status(StatusCode.ERROR, _text(error[1]))
    span.end(ended_ns)


def _text(value: str) -> str:
    """Return text that OTLP can carry. A name that is not UTF-8 would cost all the spans that are sent with it."""
    return printable(value[:_MOST_CHARACTERS])
