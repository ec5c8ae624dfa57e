"""`Client` and `AsyncClient` give what `Classifier` gives, whatever the server's limits and moods."""

import asyncio
import inspect
import json
import subprocess
import sys
import time
from email.utils import formatdate

import httpx
import numpy as np
import pytest

from tests.support import graphs
from tests.support.pictures import encoded, flat, picture
from tests.support.processes import serving, tripod
from tripod import AsyncClient, Classifier, Client, RequestError, UserError
from tripod.cli.remote import server_from
from tripod.client import retries
from tripod.client.batches import File
from tripod.client.endpoint import Endpoint
from tripod.client.exchange import Exchange, Target
from tripod.inference.output_options import OutputOptions

pytestmark = pytest.mark.needs("openssl")

KEY = "sécret"
NOWHERE = "http://127.0.0.1:1"
"""For requests that are built and never sent."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    for version in ("1", "2"):
        (folder / "pets" / version).mkdir(parents=True)
        proto = graphs.network(classes=4 + int(version))
        graphs.save(folder / "pets" / version, "model", proto, 'range = [0, 1]\nresize = "squash"\n')
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out ca.pem"
    names = ["-subj", "/CN=tripod", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def strict(folder):
    """A server with a key, a private certificate and small limits."""
    tls = "--tls-cert", folder / "ca.pem", "--tls-key", folder / "key.pem"
    limits = "--max-images", 3, "--max-body", "100KiB"
    with serving(folder / "pets", "--device", "cpu", "--api-key", KEY, *tls, *limits) as running:
        yield running


@pytest.fixture(scope="module")
def local(folder):
    with Classifier(folder / "pets", device="cpu") as classifier:
        yield classifier


@pytest.fixture(params=[Client, AsyncClient])
def call(request, strict, folder):
    """Calls one method of a new client. `given` replaces arguments of the client."""

    def run(method, *arguments, given=None, **options):
        client = request.param(**{"url": strict.url, "api_key": KEY, "ca_file": folder / "ca.pem", **(given or {})})
        if isinstance(client, Client):
            with client:
                return getattr(client, method)(*arguments, **options)

        async def awaited():
            async with client:
                return await getattr(client, method)(*arguments, **options)

        return asyncio.run(awaited())

    return run


def close_to(value):
    """Batches of other sizes may round differently."""
    if isinstance(value, dict):
        return {key: close_to(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(close_to, value)]
    return pytest.approx(value, abs=1e-5) if isinstance(value, float) else value


@pytest.mark.parametrize("method", ["classify", "embed"])
def test_the_three_classes_take_the_same_arguments(method):
    own, *others = [inspect.signature(getattr(each, method)).parameters for each in (Classifier, Client, AsyncClient)]
    assert "region" in own and others == [own, own]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("classify", {}),
        ("classify", {"top_k": 0, "device": "cpu"}),
        ("classify", {"classes": ["3", "1"], "min_score": 0.01}),
        ("classify", {"region": [(0, 0, 8, 8), (20, 20, 9, 9), "500,0,5,5", (1, 1, 5, 5), (600, 0, 5, 5)]}),
        ("embed", {}),
    ],
)
def test_a_client_gives_what_classifier_gives(call, local, tmp_path, method, options):
    (odd := tmp_path / 'a "b"\n\\caf\udce9.png').write_bytes(encoded())
    (tmp_path / "empty.png").touch()
    bad = [b"", b"notes", b'{"images": []}', encoded()[:60], tmp_path / "gone.png", tmp_path / "empty.png", None]
    images = [odd, *bad, picture(), np.asarray(picture())[::-1], str(odd), flat(7)]
    expected = getattr(local, method)(images, **options)
    assert sum("error" not in result for result in expected) >= 5
    assert call(method, images, **options) == close_to(expected)
    assert call(method, flat(7), **options) == close_to(getattr(local, method)(flat(7), **options))
    assert call(method, [], **options) == []


def test_a_long_list_is_split_to_the_servers_limits_and_keeps_its_order(call, local):
    images = [flat(grey) + bytes(60_000 * (grey % 50 < 2)) for grey in range(150)]
    found = call("classify", [*images[:70], flat(0) + bytes(200_000), *images[70:]], top_k=0)
    assert "raise --max-body" in found.pop(70)["error"]["detail"]
    assert found == close_to(local.classify(images, top_k=0))


def test_a_version_is_asked_for(call):
    found = [call("classify", flat(1), top_k=0, given={"model": "pets", "version": each}) for each in (1, "2", None)]
    assert [len(result["scores"]) for [result] in found] == [5, 6, 6]


def test_the_command_asks_for_a_version_and_trusts_a_private_ca(strict, folder):
    flags = "--server", strict.url, "--api-key", KEY, "--ca-file", folder / "ca.pem", "--version", 1
    body = json.loads(tripod("classify", "-", "--json", "--top-k", 0, *flags, input=flat(1)).stdout)
    assert body["version"] == "1" and len(body["results"][0]["scores"]) == 5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((None, None, "2", None, {}), "--version needs a running server"),
        ((None, None, None, "ca.pem", {}), "--ca-file needs a running server"),
        ((NOWHERE, None, None, None, {"max_batch": "4"}), "--max-batch has no effect with --server"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(arguments, cause):
    with pytest.raises(UserError, match=cause):
        server_from(*arguments)


@pytest.mark.parametrize(
    ("given", "options", "kind", "cause"),
    [
        ({"api_key": None}, {}, UserError, "API key"),
        ({"api_key": "a\nb"}, {}, UserError, "line break"),
        ({"model": "birds"}, {}, UserError, "no model is called 'birds'"),
        ({"version": 7}, {}, UserError, "no version '7'"),
        ({"ca_file": None}, {}, UserError, "give a private CA"),
        ({"ca_file": __file__}, {}, UserError, "give a PEM file"),
        ({"url": "ftp://127.0.0.1"}, {}, UserError, "give a URL"),
        ({"url": "127.0.0.1:port"}, {}, UserError, "give a URL"),
        ({}, {"classes": "zebra"}, RequestError, "no class 'zebra'"),
        ({}, {"device": "cuda"}, RequestError, "its devices are cpu"),
        ({}, {"classes": range(1001)}, RequestError, "the limit is 1000"),
    ],
)
def test_a_fault_that_is_no_images_is_raised(call, given, options, kind, cause):
    with pytest.raises(kind, match=cause):
        call("classify", [flat(1)] * 40, given=given, **options)


def test_a_closed_client_says_so(strict, folder):
    with Client(strict.url, KEY, ca_file=folder / "ca.pem") as client:
        assert "predictions" in client.classify(flat(1))[0]
    with pytest.raises(UserError, match="closed"):
        client.classify(flat(1))


def test_importing_the_clients_loads_no_runtime():
    code = "import sys; from tripod import AsyncClient, Client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "httpx" in loaded
    assert not loaded & {"torch", "onnx", "onnxruntime", "pyopencl", "openvino", "av", "fastapi", "pydantic"}


def refusal(status, code, retry_after=None):
    headers = {"Retry-After": retry_after} if retry_after else {}
    return httpx.Response(status, headers=headers, json={"status": status, "code": code, "detail": code})


def answer(*results, version="1"):
    return httpx.Response(200, json={"model": "m", "version": version, "results": [*results] or [{"scores": [1]}]})


def exchange(**target):
    return Exchange(Target(endpoint=Endpoint.of(NOWHERE), **target), OutputOptions(), None)


def play(exchange, *replies, files=1):
    """Gives the replies to an exchange, and returns its requests, its pauses and its results."""
    steps, replies, requests, pauses, reply = exchange.results([File(b"x")] * files), [*replies], [], [], None
    try:
        while True:
            step = steps.send(reply)
            (requests if isinstance(step, httpx.Request) else pauses).append(step)
            reply = replies.pop(0) if isinstance(step, httpx.Request) else None
    except StopIteration as stop:
        assert not replies
        return requests, pauses, stop.value


@pytest.mark.parametrize(
    ("reply", "least_seconds"),
    [
        (refusal(429, "queue_full", "7"), 7),
        (refusal(503, "no_device", "1"), 1),
        (httpx.Response(503, headers={"Retry-After": "3"}, text="<h1>"), 3),
        (httpx.Response(429, headers={"Retry-After": "soon"}), 0.1),
        (httpx.Response(502), 0.1),
        (httpx.ReadError(""), 0.1),
    ],
)
def test_a_passing_failure_is_waited_out(reply, least_seconds):
    _, [pause], found = play(exchange(), reply, answer())
    assert least_seconds <= pause <= 1.5 * least_seconds and found == [[{"scores": [1], "name": None}]]
    with pytest.raises((RequestError, UserError)):
        play(exchange(retry_seconds=0), reply)


def test_retry_after_may_be_a_date():
    headers = httpx.Headers({"Retry-After": formatdate(time.time() + 1000, usegmt=True)})
    assert 900 < retries.asked_seconds(headers) <= 1000


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (refusal(503, "model_unavailable"), "refused"),
        (httpx.ConnectError("refused"), "cannot reach"),
        (httpx.Response(200, text="<html>"), "did not answer as Tripod does"),
        (httpx.Response(404, json=[]), "404 Not Found"),
    ],
)
def test_a_lasting_failure_is_raised_at_once(reply, cause):
    with pytest.raises(UserError, match=cause):
        play(exchange(), reply)


def test_a_server_that_has_answered_is_waited_for_and_a_command_outwaits_any_queue():
    assert play(exchange(has_answered=True), httpx.ConnectError(""), answer())[1]
    assert play(exchange(retry_seconds=0, outwaits_full_queue=True), refusal(429, "queue_full", "1"), answer())[1]


def test_an_image_whose_device_was_lost_is_sent_again():
    lost = {"error": {"code": "no_device", "detail": ""}}
    found = play(exchange(), answer(lost, {"scores": [2]}), answer(), files=2)[2]
    assert [result["scores"] for [result] in found] == [[1], [2]]


def test_a_proxys_limit_splits_a_batch():
    assert len(play(exchange(), httpx.Response(413, text="<h1>"), answer(), answer(), files=2)[2]) == 2


def test_one_call_keeps_to_the_version_that_answered_first():
    play(one := exchange(), answer(version="1"))
    assert play(one, answer(version="1"))[0][0].url.params["version"] == "1"
    with pytest.raises(UserError, match="changed from version 1 of m to 2"):
        play(one, answer(version="2"))
    with pytest.raises(UserError, match="m has no version 1"):
        play(exchange(version="1"), answer(version="2"))
