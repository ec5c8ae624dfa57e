"""Receives the OTLP messages of OpenTelemetry's SDK on a loopback port, as a collector does."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass(frozen=True)
class Span:
    name: str
    trace_id: str
    id: str
    parent_id: str
    is_server: bool
    started_ns: int
    ended_ns: int
    error: str | None
    attributes: dict
    resource: dict


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.asked.set()
        self.server.answering.wait()
        if is_otlp := (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf"):
            self.server.bodies.append(body)
        self.send_response(200 if is_otlp else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    """Clearing `answering` makes it hang. `asked` is set by each message, answered or not."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.asked, self.answering = [], threading.Event(), threading.Event()
        self.answering.set()

    def spans(self):
        return [
            Span(
                name=span.name,
                trace_id=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent_id=span.parent_span_id.hex(),
                is_server=span.kind == span.SPAN_KIND_SERVER,
                started_ns=span.start_time_unix_nano,
                ended_ns=span.end_time_unix_nano,
                error=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
                attributes=_values(span.attributes),
                resource=_values(group.resource.attributes),
            )
            for body in [*self.bodies]
            for group in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]


@contextmanager
def collecting():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            collector.shutdown()
