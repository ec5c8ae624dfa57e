import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.pictures import encoded, flat, picture
from tests.support.plugins.faulty import SLOW
from tests.support.processes import plugins, serving, until


@pytest.fixture(scope="module")
def small(probe, tmp_path_factory):
    limits = "--max-queue 3 --max-queue-bytes 1MiB --max-body 2MiB --max-images 20 --decode-memory 40MiB --max-batch 1"
    times = "--request-timeout 3 --upload-timeout 0.5"
    env = plugins(tmp_path_factory.mktemp("plugins"), faulty="faulty:FaultyAdapter")
    with serving(probe, "--device", "faulty", *limits.split(), *times.split(), env=env) as server:
        yield server


@pytest.fixture(autouse=True)
def _nothing_stays_admitted(small):
    yield
    until(lambda: small.metric("tripod_admitted_bytes") == small.metric("tripod_admitted_requests") == 0)


def slow(server, images):
    return server.post("/v1/classify", files=[("f", flat(SLOW))] * images)


def connect(server, length, body=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(b"POST /v1/classify HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (length, body))
    return connection


@pytest.mark.parametrize(
    ("request_", "setting"),
    [
        ({"content": bytes(3 << 20)}, "--max-body"),
        ({"content": [bytes(1 << 16)] * 48}, "--max-body"),
        ({"content": gzip.compress(bytes(200 << 20), 1), "headers": {"Content-Encoding": "gzip"}}, "--max-body"),
        ({"files": [("f", flat(1))] * 21}, "--max-images"),
        ({"files": [("f", b"")] * 5000}, "--max-images"),
        ({"json": {"images": [""] * 21}}, "--max-images"),
        ({"content": json.dumps([[]] * 100_000)}, "--max-images"),
        ({"content": encoded(picture(width=4000, height=3000))}, "--decode-memory"),
    ],
)
def test_each_limit_names_its_setting(small, request_, setting):
    response = small.post("/v1/classify", **request_)
    assert response.status_code == 413
    assert setting in response.json()["detail"]


def test_a_declared_length_is_refused_before_the_upload(small):
    with connect(small, 3 << 20) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_an_idle_server_admits_more_than_its_queue_holds(small):
    assert small.classify(flat(1) + bytes(1500 << 10))["device"] == "faulty:0"


def test_a_full_queue_refuses_while_health_answers(small):
    with ThreadPoolExecutor(3) as pool:
        accepted = [pool.submit(slow, small, 2) for _ in range(3)]
        until(lambda: small.metric("tripod_admitted_requests") == 3)
        refused = small.post("/v1/classify", content=flat(1))
        assert small.health() == "ok"
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert [each.result().status_code for each in accepted] == [200] * 3


def test_bytes_are_bounded_but_for_one_request_that_the_small_ones_cannot_keep_out(small):
    large = flat(1) + bytes(1500 << 10)
    with ThreadPoolExecutor(2) as pool, connect(small, 1000, b"x"):
        pool.submit(slow, small, 3)
        until(lambda: small.metric("tripod_admitted_requests"))
        outsize = pool.submit(small.post, "/v1/classify", files=[("f", large), *[("f", flat(SLOW))] * 3])
        until(lambda: small.metric("tripod_admitted_requests") == 2 or outsize.done())
        assert "--max-queue-bytes" in small.post("/v1/classify", content=large).text
        small.classify(flat(1))
    assert outsize.result().status_code == 200


def test_work_past_its_deadline_is_dropped(small):
    before = small.device("faulty:0")["images"]
    assert slow(small, 20).json()["code"] == "deadline_exceeded"
    small.classify(flat(1))
    assert small.device("faulty:0")["images"] - before < 15


def test_work_whose_client_left_is_dropped(small):
    import base64

    before = small.device("faulty:0")["images"]
    body = json.dumps({"images": [base64.b64encode(flat(SLOW)).decode()] * 9}).encode()
    with connect(small, len(body), body):
        until(lambda: small.metric("tripod_queue_depth"))
    until(lambda: not small.metric("tripod_admitted_requests"))
    small.classify(flat(1))
    assert small.device("faulty:0")["images"] - before < 9


def test_stalled_uploads_hold_no_place_and_time_out(small):
    stalled = [connect(small, 1000, b"\xff\xd8") for _ in range(6)]
    small.classify(flat(1))
    for connection in stalled:
        with connection:
            assert connection.recv(12) == b"HTTP/1.1 408"


def test_stalled_headers_time_out(small):
    with socket.create_connection(("127.0.0.1", small.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/classify HTTP/1.1\r\nHo")
        assert connection.recv(1) == b""
