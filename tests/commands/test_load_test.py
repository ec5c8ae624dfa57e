"""`tripod bench --server` finds the rate that a server sustains, and says so when the limit was its own."""

import asyncio
import json
import math
import socket
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from typer.testing import CliRunner

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import plugins, serving
from tripod import UserError, loop
from tripod.cli import bench, create_app
from tripod.client import capacity, load_generator
from tripod.client.capacity import Step
from tripod.client.endpoint import Endpoint
from tripod.client.load_generator import LoadGenerator, Timings


def timings(latencies, **more):
    return Timings(**{"latencies_seconds": latencies, "lags_seconds": [0] * len(latencies), **more})


def simulated(rate, server_rate):
    """The step that a server with one queue gives, which needs 1 / `server_rate` seconds for each request."""
    latencies = [(1 + max(0, number * (1 - server_rate / rate))) / server_rate for number in range(int(5 * rate) + 20)]
    return Step.of(rate, timings(latencies), most_p99_ms=60_000)


@pytest.mark.parametrize(("first", "server_rate"), [(1, 3.3), (7, 30), (100, 2500), (40, 11)])
def test_the_search_ends_near_the_true_capacity_however_loose_the_limit(first, server_rate):
    steps = [simulated(first, server_rate)]
    while rate := capacity.next_rate(steps):
        steps.append(simulated(rate, server_rate))
    assert capacity.capacity(steps) == pytest.approx(server_rate, rel=0.06) and len(steps) <= 11


def test_the_search_ends_when_no_rate_or_every_rate_is_sustained():
    for latency, expected in [(2, 0), (0.001, capacity.HIGHEST_RATE)]:
        steps, rate = [], 10
        while rate:
            steps.append(Step.of(rate, timings([latency] * 20), 1000))
            rate = capacity.next_rate(steps)
        assert capacity.capacity(steps) == expected


@pytest.mark.parametrize(
    ("found", "verdict", "client_limit"),
    [
        (timings([0.01] * 99 + [9]), "sustained", None),
        (timings([0.01] * 98 + [9, 9]), "too slow", None),
        (timings([0.01] * 85 + [0.4] * 15), "sustained", None),
        (timings([number / 500 for number in range(100)]), "falls behind", None),
        (timings([0.01] * 99 + [math.nan], errors=Counter(lost=1)), "errors", None),
        (timings([math.nan], errors=Counter(lost=1)), "errors", None),
        (timings([0.01] * 100, cpu_share=1), "sustained", None),
        (timings([9] * 100, cpu_share=1), "too slow", "it used all of its core"),
        (timings([9] * 100, lags_seconds=[8] * 100), "too slow", "it sent requests up to 8000 ms late"),
        (timings([9] * 100, lacked_connections=True), "too slow", "it could open no more connections"),
    ],
)
def test_a_step_is_judged(found, verdict, client_limit):
    step = Step.of(100, found, most_p99_ms=500)
    assert (step.verdict, step.client_limit) == (verdict, client_limit)
    assert all(value is None or math.isfinite(value) for value in (step.p50_ms, step.p99_ms))


def response(status, body, *headers):
    return b"\r\n".join([b"HTTP/1.1 %d X" % status, b"Content-Length: %d" % len(body), *headers, b"", body])


ANSWER = b'{"version": "1", "results": [{"device": "cpu"}]}'


@asynccontextmanager
async def generator_for(reply, timeout_seconds=60):
    """A generator, aimed at a stand-in for a proxy that answers each request with what `reply` returns for its head."""

    async def serve(reader, writer):
        try:
            while data := await reply(await reader.readuntil(b"IMAGE")):
                writer.write(data)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        endpoint = Endpoint.of(f"http://me:pw@127.0.0.1:{server.sockets[0].getsockname()[1]}/below", "key")
        yield LoadGenerator(endpoint, {"model": "a b"}, [b"IMAGE"], timeout_seconds)


def test_requests_go_on_arriving_while_none_is_answered_and_their_wait_counts():
    heads = []

    async def run():
        all_came = asyncio.Event()

        async def reply(head):
            heads.append(head)
            if len(heads) == 50:
                all_came.set()
            await all_came.wait()
            return response(200, ANSWER)

        async with generator_for(reply) as generator:
            return await generator.run(500, 50)

    found = loop.run(run())
    assert not found.errors and found.answered_by == {("1", "cpu")}
    assert found.latencies_seconds[0] >= 48 / 500  # The first could not be answered before the last was due.
    for line in (b"POST /below/v1/classify?model=a+b ", b"X-API-Key: key\r\n", b"Authorization: Basic bWU6cHc=\r\n"):
        assert line in heads[0]


def run_against(data, count, timeout_seconds=60, limit_seconds=math.inf, rate=1000):
    async def reply(_):
        return data

    async def run():
        async with generator_for(reply, timeout_seconds) as generator:
            return await generator.run(rate, count, limit_seconds)

    return loop.run(run())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (response(429, b'{"code": "queue_full"}'), "429 queue_full"),
        (response(502, b"<h1>"), "502, not from Tripod"),
        (response(200, b"[]"), "200, not from Tripod"),
        (b"SSH-2.0\r\n", "connection lost"),
        (None, "connection lost"),
    ],
)
def test_an_error_is_named_and_ends_the_step(data, cause):
    found = run_against(data, 60_000, rate=100)
    assert found.errors == {cause: len(found.latencies_seconds)} and len(found.latencies_seconds) < 60_000


def test_a_silent_server_and_a_slow_one_end_the_step():
    assert run_against(b"HTTP/1.1 200", 3, timeout_seconds=0.05).errors == {"no answer within 0.05 s": 3}
    assert 200 < len(run_against(response(200, ANSWER), 20_000, limit_seconds=0).latencies_seconds) < 20_000


def test_a_proxy_may_close_each_connection_and_a_lack_of_connections_is_noted(monkeypatch):
    monkeypatch.setattr(load_generator, "MOST_CONNECTIONS", 16)
    found = run_against(response(200, ANSWER, b"Connection: close"), 60, rate=1e6)
    assert not found.errors and found.lacked_connections and not any(map(math.isnan, found.latencies_seconds))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"p99": 100}, "--p99 needs a running server"),
        ({"arguments": ["a.jpg", "b.jpg"]}, "add --server URL"),
        ({"server": True, "layers": True}, "--layers times a model in this process"),
        ({"server": True}, "there is no image to send"),
        ({"server": True, "arguments": ["gone.jpg"]}, "gone.jpg: cannot read the file"),
        ({"server": True, "p99": math.nan}, "--p99 is nan"),
        ({"server": True, "seconds": 0}, "--seconds is 0"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(monkeypatch, arguments, cause):
    monkeypatch.setattr("tripod.logs.configure", lambda *_: None)
    with socket.socket() as closed, pytest.raises(UserError, match=cause):
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}" if "server" in arguments else None
        bench.bench(**arguments | {"server": url}, device=None)


def test_the_command_finds_the_capacity_of_a_real_server(tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setattr("tripod.logs.configure", lambda *_: None)
    monkeypatch.setattr("tripod.jobs.load_test._FEWEST_REQUESTS", 3)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/grey.png").write_bytes(flat(1))
    (tmp_path / "photos/notes.png").write_text("notes")
    flags = "--device", "paced", "--max-batch", 4, "--max-queue", 6, "--api-key", "k"
    model = graphs.save(tmp_path, "probe", graphs.network(classes=256), 'range = [0, 1]\nresize = "squash"\n')
    with serving(model, *flags, env=plugins(tmp_path, paced="paced:PacedAdapter")) as server:
        asked = ["bench", "--server", server.url, str(tmp_path / "photos"), "--api-key", "k", "--seconds", "0.5"]
        done = CliRunner().invoke(create_app(["bench"]), [*asked, "--p99", "30000", "--json"], catch_exceptions=False)
    report = json.loads(done.stdout)
    assert done.exit_code == 0 and f"Leaving out {tmp_path}/photos/notes.png" in caplog.text
    assert (report["model"], report["devices"], report["images"]) == ("probe", ["paced:0"], 1)
    # The device sleeps for 80 ms in each batch of up to 4, and the queue can hide 6 of a step's requests.
    assert 0 < report["capacity"] < 50 + 6 / 0.5 + 10 and report["steps"][0]["p50_ms"] >= 80
    assert report["steps"][-1]["rate"] > report["capacity"] and report["steps"][-1]["verdict"] != "sustained"
    bench._print_capacity(report)
    assert f"{report['capacity']:g} requests a second" in capsys.readouterr().out
