"""Traces: a real server's spans, as OpenTelemetry's SDK sends them, join the caller's trace."""

import asyncio
import os
import random
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import grpc
import httpx
import pytest
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, use_span

from tests.support import graphs
from tests.support.collector import collecting
from tests.support.pictures import flat
from tests.support.plugins.faulty import CRASHES
from tests.support.processes import ROOT, plugins, serving, until
from tripod.api import tracing
from tripod.inference import traces
from tripod.inference.traces import Attempt, Trace
from tripod.protos import message

CALLER = "00f067aa0ba902b7"
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.fixture(scope="module")
def collector():
    with collecting() as running:
        yield running


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def traced(collector, faults, tmp_path_factory):
    graphs.save(folder := tmp_path_factory.mktemp("traced"))
    env = plugins(faults, faulty="faulty:FaultyAdapter") | {ENDPOINT: collector.url, "OTEL_BSP_SCHEDULE_DELAY": "20"}
    flags = "--device", "faulty", "--load", "on-demand", "--access-log", "--grpc-port", 0
    with serving(folder, *flags, "--request-timeout", 20, env=env) as running:
        yield running


def traceparent(flags="01"):
    trace_id = os.urandom(16).hex()
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{flags}"}


def spans_of(collector, trace_id):
    """The request's span, and its stages in order of their start. The request's is the last to be sent."""
    root = until(lambda: next((s for s in collector.spans() if s.trace_id == trace_id and s.is_server), None))
    stages = [each for each in collector.spans() if each.parent_id == root.id]
    assert all(root.started_ns - 1e6 <= each.started_ns <= each.ended_ns <= root.ended_ns + 1e6 for each in stages)
    return root, sorted(stages, key=lambda each: (each.started_ns, each.ended_ns))


def test_a_request_and_its_stages_join_the_callers_trace(traced, collector):
    trace_id, headers = traceparent()
    response = traced.post("/v1/classify?model=probe", content=flat(1), headers=headers)
    root, stages = spans_of(collector, trace_id)
    assert (root.name, root.parent_id, root.error) == ("POST /v1/classify", CALLER, None)
    assert root.resource["service.name"] == "tripod"
    assert root.attributes == {
        "http.request.method": "POST",
        "http.route": "/v1/classify",
        "http.response.status_code": 200,
        "url.scheme": "http",
        "url.path": "/v1/classify",
        "tripod.model": "probe",
        "tripod.version": "1",
        "tripod.device": "faulty:0",
        "tripod.fallback": False,
        "tripod.request_id": response.headers["X-Request-ID"],
    }
    assert [each.name for each in stages] == ["upload", "load", "decode", "queue", "batch"]
    batch = {"tripod.model": "probe", "tripod.version": "1", "tripod.device": "faulty:0", "tripod.batch.size": 1}
    assert batch.items() <= stages[-1].attributes.items() and f"trace_id={trace_id}" in traced.log


def test_grpc_follows_the_rpc_conventions(traced, collector):
    method = "inference.GRPCInferenceService/ModelInfer"
    file = {"name": "files", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [flat(1)]}}
    with grpc.insecure_channel(f"127.0.0.1:{traced.grpc_port}") as channel:
        for model, status, names in [("probe", "OK", ["decode", "queue", "batch"]), ("absent", "NOT_FOUND", [])]:
            trace_id, headers = traceparent()
            request = message("inference.InferRequest")(model_name=model, inputs=[file]).SerializeToString()
            assert channel.unary_unary(f"/{method}").future(request, metadata=[*headers.items()]).code().name == status
            root, stages = spans_of(collector, trace_id)
            expected = {"rpc.system.name": "grpc", "rpc.method": method, "rpc.status_code": status}
            assert (root.name, root.parent_id, root.error) == (method, CALLER, None)
            assert expected.items() <= root.attributes.items()
            assert [each.name for each in stages if each.name != "load"] == names


def test_probes_and_what_the_caller_did_not_sample_are_left_out(traced, collector):
    (unsampled, dropped), (probe, sampled) = traceparent("00"), traceparent()
    traced.post("/v1/classify", content=flat(1), headers=dropped)
    traced.get("/health/ready", headers=sampled)
    traced.post("/v1/classify", content=b"notes", headers={"traceparent": b"\xff-junk", "X-Request-ID": "last"})
    last = until(lambda: [each for each in collector.spans() if each.attributes.get("tripod.request_id") == "last"])[0]
    assert not {unsampled, probe} & {each.trace_id for each in collector.spans()}
    assert f"trace_id={unsampled}" in traced.log and f"trace_id={last.trace_id}" in traced.log
    assert (last.parent_id, last.error, last.attributes["tripod.error"]) == ("", None, "not_an_image")
    assert spans_of(collector, last.trace_id)[1][-1].attributes["error.type"] == "not_an_image"


def test_a_path_and_a_method_of_the_clients_choosing_name_no_span(traced, collector):
    trace_id, headers = traceparent()
    traced.http.request("PURGE", "/%ff%0a" + "x" * 5000, headers=headers)
    root, _ = spans_of(collector, trace_id)
    assert (root.name, root.attributes["http.request.method"]) == ("HTTP", "_OTHER")
    assert root.attributes["url.path"].isprintable() and len(root.attributes["url.path"]) < 1100


def test_a_retry_shows_as_a_failed_batch_and_a_second_queue(traced, collector):
    trace_id, headers = traceparent()
    assert traced.post("/v1/classify", content=flat(CRASHES), headers=headers).status_code == 500
    root, stages = spans_of(collector, trace_id)
    assert (root.attributes["error.type"], root.attributes["tripod.retries"]) == ("500", 1) and "twice" in root.error
    tries = [(s.name, s.attributes["tripod.retry"], s.attributes.get("error.type")) for s in stages[-4:]]
    lost = "worker_lost"
    assert tries == [("queue", 0, None), ("batch", 0, lost), ("queue", 1, None), ("batch", 1, lost)]


def test_a_request_that_is_given_up_shows_where_it_was_waiting(traced, collector):
    traced.classify(flat(1))
    (trace_id, headers), worker = traceparent(), traced.device("faulty:0")["pid"]
    os.kill(worker, signal.SIGSTOP)
    try:
        with pytest.raises(httpx.ReadTimeout):
            traced.post("/v1/classify", content=flat(1), headers=headers, timeout=1)
        root, stages = spans_of(collector, trace_id)
    finally:
        os.kill(worker, signal.SIGCONT)
    assert root.attributes["tripod.error"] == "client_left" and "http.response.status_code" not in root.attributes
    assert (stages[-1].name, stages[-1].attributes["error.type"]) == ("queue", "unfinished")


def test_a_collector_that_hangs_holds_up_no_request(traced, collector):
    collector.answering.clear()
    try:
        collector.asked.clear()
        traced.classify(flat(1))
        assert collector.asked.wait(60)
        received = len(collector.bodies)
        assert all("predictions" in traced.classify(flat(grey)) for grey in range(30))
        assert len(collector.bodies) == received
    finally:
        collector.answering.set()


@pytest.fixture
def new_tracer(monkeypatch, collector):
    """Makes this process's tracer anew, with the given variables."""

    def make(**variables):
        for name, value in {ENDPOINT: collector.url, **variables}.items():
            monkeypatch.setenv(name, value)
        tracing.tracer.cache_clear()
        return tracing.tracer()

    yield make
    tracing.tracer.cache_clear()


def fake_call():
    return SimpleNamespace(id="own", key=SimpleNamespace(name=None), model=None, error=None, status=200, trace_id=None)


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({ENDPOINT: ""}, None),
        ({"OTEL_SDK_DISABLED": "True"}, None),
        ({"OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "set it to otlp"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "set it to http/protobuf"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "127.0.0.1"}, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT is no HTTP URL"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "0"}, "max_queue_size"),
    ],
)
def test_traces_stay_off_and_say_why_if_they_were_asked_for(new_tracer, caplog, variables, warning):
    assert new_tracer(**variables) is None
    assert warning in caplog.text if warning else not caplog.text


def test_a_missing_extra_is_named(new_tracer, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "tripod.api.spans", None)
    assert new_tracer() is None and "pip install 'tripod-server[otel]'" in caplog.text


def test_the_samplers_ratio_holds_and_a_stopping_server_sends_the_last_spans(new_tracer, collector):
    variables = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}
    tracer = new_tracer(**variables, OTEL_SERVICE_NAME="birds", OTEL_BSP_SCHEDULE_DELAY="3600000")
    random.seed(0)
    sampled = [span for _ in range(10_000) if (span := tracer.begin(fake_call(), {}))]
    for span in sampled:
        span.end_http({"path": "/"}, "GET")
    asyncio.run(tracing.flush())
    assert 70 < len(sampled) < 130 and traces.CURRENT.get() is None
    assert sum(each.resource["service.name"] == "birds" for each in collector.spans()) == len(sampled)


def test_a_server_stops_without_a_collector_that_hangs(new_tracer, collector, caplog, monkeypatch):
    monkeypatch.setattr(tracing, "_FLUSH_SECONDS", 0)
    new_tracer().begin(fake_call(), {}).end_http({"path": "/"}, "GET")
    collector.answering.clear()
    try:
        asyncio.run(tracing.flush())
    finally:
        collector.answering.set()
    assert "The last spans are lost" in caplog.text


def test_the_span_of_an_application_that_mounts_tripod_is_the_parent(new_tracer):
    own = NonRecordingSpan(SpanContext(0xABC, 1, is_remote=False, trace_flags=TraceFlags(1)))
    with use_span(own):
        span = new_tracer().begin(call := fake_call(), {b"traceparent": traceparent()[1]["traceparent"].encode()})
    span.end_http({"path": "/"}, "GET")
    tracing.tracer().flush()
    assert int(call.trace_id, 16) == 0xABC


def test_images_of_one_batch_share_their_spans_and_a_trace_is_bounded():
    trace = Trace()
    for image in range(1000):
        stay = Attempt(
            image=image, device="cpu", fallback=False, queued_at=0, batch_started=1 + image // 4, batch_size=8
        )
        trace.add_attempt(stay, batch_seconds=0.5)
    assert [(each.name, each.started, each.ended, each.attributes["tripod.images"]) for each in trace.stages[:2]] == [
        ("queue", 0, 1, 4),
        ("batch", 1, 1.5, 4),
    ]
    assert len(trace.stages) == traces.MOST_STAGES and trace.dropped


def test_without_a_collector_nothing_of_opentelemetry_is_imported():
    sources = {path.name: path.read_text() for path in (ROOT / "app/tripod").rglob("*.py")}
    users = {name for name, text in sources.items() if re.search(r"(from|import) (opentelemetry|.*api.*spans)", text)}
    assert users == {"spans.py", "tracing.py"}
    code = "import sys; from tripod.api import tracing; print(tracing.tracer(), *sys.modules)"
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    found = subprocess.check_output([sys.executable, "-c", code], text=True, env=env)
    assert found.startswith("None ") and "opentelemetry" not in found
