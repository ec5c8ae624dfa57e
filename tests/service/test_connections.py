"""Clients that send too much, stop sending, or never read."""

import http.client
import json
import socket
import threading
import time
import urllib.error
import urllib.request
from contextlib import closing

import pytest

from tests.support.pictures import flat
from tests.support.processes import serving, until

KEY = {"X-API-Key": "key"}


@pytest.fixture(scope="module")
def strict(probe):
    flags = "--device cpu --api-key key --max-body 1MiB --upload-timeout 1 --request-timeout 4"
    with serving(probe, *flags.split(), headers=KEY) as server:
        yield server


def connect(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(data)
    return connection


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


@pytest.mark.parametrize(
    "head",
    [
        b"GET /health/live HTTP/1.1\r\nCookie: %b\r\n\r\n" % (b"a" * (65 << 10)),
        b"GET /health/live HTTP/1.1\r\nCookie: %b" % (b"a" * (20 << 20)),
        b"POST /v1/classify HTTP/1.1\r\n%bContent-Length: 1\r\n\r\nx" % (b"A: b\r\n" * 40_000),
        b"GET /?%b HTTP/1.1\r\n\r\n" % (b"a" * (1 << 20)),
        b"POST /v1/classify HTTP/1.1\r\nX-API-Key: key\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nA: %b"
        % (b"a" * (1 << 20)),
    ],
    ids=["whole", "endless", "many", "url", "trailer"],
)
def test_headers_have_a_limit(strict, head):
    with connect(strict, head) as connection:
        status, body = answer_on(connection)
    assert (status, body["code"]) == (431, "headers_too_large")
    assert strict.get("/health/live", headers={"Cookie": "a" * (60 << 10)}).status_code == 200


def test_the_limit_on_headers_is_for_each_request(strict):
    with closing(http.client.HTTPConnection("127.0.0.1", strict.port, timeout=30)) as connection:
        for _ in range(4):
            connection.request("POST", "/v1/classify", flat(1) + bytes(300 << 10), KEY | {"Cookie": "a" * (40 << 10)})
            response = connection.getresponse()
            assert (response.status, response.will_close, bool(response.read())) == (200, False, True)


@pytest.mark.parametrize(
    ("path", "headers", "status"), [("/v1/classify", {}, 401), ("/no", KEY, 404), ("/v1/classify", KEY, 413)]
)
def test_an_early_refusal_reaches_a_client_that_sends_its_whole_body_first(strict, path, headers, status):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refused:
        opener.open(urllib.request.Request(strict.url + path, bytes(20 << 20), headers), timeout=30)
    with refused.value as response:
        assert json.load(response)["status"] == status


@pytest.mark.parametrize("closing_header", [b"", b"Connection: close\r\n"])
@pytest.mark.parametrize("drips", [False, True])
def test_a_body_that_follows_a_refusal_still_has_its_timeouts(strict, closing_header, drips):
    with connect(strict, b"POST /no HTTP/1.1\r\n%bContent-Length: 9000\r\n\r\n" % closing_header) as connection:
        assert answer_on(connection)[0] == 401
        connection.sendall(b"x")
        time.sleep(0 if drips else 2)
        with pytest.raises(ConnectionError):
            for _ in range(100 if drips else 10):
                connection.sendall(b"x")
                time.sleep(0.1)


def test_a_kept_alive_connection_goes_on_after_an_early_refusal(strict):
    with closing(http.client.HTTPConnection("127.0.0.1", strict.port, timeout=30)) as connection:
        connection.request("POST", "/v1/classify", bytes(2 << 20), KEY)
        assert json.load(connection.getresponse())["code"] == "too_large"
        time.sleep(1.5)
        connection.request("POST", "/v1/classify", flat(1), KEY)
        assert connection.getresponse().status == 200


@pytest.mark.parametrize("delay", ["0", "0.5"])
def test_stopping_resets_no_kept_alive_clients_request(probe, delay):
    outcomes = []

    def client(pause_seconds):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
            for _ in range(5000):
                try:
                    connection.request("POST", "/v1/classify", flat(1))
                    response = connection.getresponse()
                    response.read()
                except OSError as error:
                    outcomes.append(repr(error))
                    return
                outcomes.append(response.status)
                if response.will_close:  # It would now go to another replica.
                    return
                time.sleep(pause_seconds)

    with serving(probe, "--device", "cpu", "--drain-delay", delay) as server:
        threads = [threading.Thread(target=client, args=(0.02 * number,)) for number in range(30)]
        for thread in threads:
            thread.start()
        until(lambda: len(outcomes) > 200)
        with connect(server, b"POST /v1/classify HTTP/1.1\r\n") as begun:
            server.process.terminate()
            for thread in threads:
                thread.join()
            begun.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(flat(1)), flat(1)))
            outcomes.append(answer_on(begun)[0])
        assert server.process.wait(30) == 0
    assert set(outcomes) == {200}
