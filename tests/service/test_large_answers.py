"""A small request can ask for a very large answer."""

import base64
import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import serving, until

CLASSES = 21_000
GAINS = np.arange(CLASSES, dtype=np.float32)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Class i scores i times the image's grey."""
    nodes = [graphs.node("ReduceMean", "x", "a", axes=[1, 2, 3]), graphs.node("Flatten", "a", "b")]
    nodes.append(graphs.node("MatMul", "b gains", "y"))
    proto = graphs.graph(nodes, {"x": ["n", 3, 4, 4]}, {"y": ["n", CLASSES]}, {"gains": GAINS[None]})
    path = graphs.save(tmp_path_factory.mktemp("wide"), "wide", proto)
    with serving(path, "--device", "cpu", "--upload-timeout", "2") as server:
        yield server


def images(count):
    return [base64.b64encode(flat(1 + number % 200)).decode() for number in range(count)]


def infer(server, count, **options):
    given = {"name": "x", "datatype": "BYTES", "shape": [count], "data": images(count)}
    return server.post(
        "/v2/models/wide/infer", json={"inputs": [given], "outputs": [{"name": "y", "parameters": options}]}
    )


def test_an_answer_has_a_limit_on_every_protocol(wide):
    before = wide.device("cpu")["images"]
    refused = (
        wide.post(f"/v1/classify?top_k={CLASSES}", json={"images": images(256)}),
        infer(wide, 256, classification=CLASSES),
    )
    for response in refused:
        assert response.status_code == 413
        assert "5376000 predictions, and the limit is 1000000" in response.text
    assert wide.device("cpu")["images"] == before


def test_a_large_answer_is_whole_and_other_requests_are_answered_while_it_is_built(wide):
    before, during = wide.device("cpu")["images"], 0
    with ThreadPoolExecutor(1) as pool:
        request = wide.http.build_request("POST", f"/v1/classify?top_k={CLASSES}", json={"images": images(47)})
        begun = pool.submit(wide.http.send, request, stream=True)
        while not begun.done():
            during += wide.device("cpu")["images"] == before + 47
    results = json.loads(begun.result().read())["results"]
    assert during >= 3
    assert [(len(each["predictions"]), each["predictions"][0]["score"]) for each in results] == [
        (CLASSES, grey * (CLASSES - 1)) for grey in range(1, 48)
    ]


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("classes", [0, CLASSES])
def test_a_large_tensor_is_whole(wide, binary, classes):
    response = infer(wide, 16, binary_data=binary, classification=classes)
    end = int(response.headers.get("inference-header-content-length", len(response.content)))
    (output,), raw = json.loads(response.content[:end])["outputs"], response.content[end:]
    assert output["shape"] == [16, CLASSES]
    assert len(raw) == (output["parameters"]["binary_data_size"] if binary else 0)
    if not classes:
        found = np.frombuffer(raw, "<f4") if binary else output["data"]
        np.testing.assert_array_equal(found, np.outer(range(1, 17), GAINS).ravel())
        return
    texts = [f"{grey * index:.6f}:{index}:{index}" for grey in range(1, 17) for index in reversed(range(CLASSES))]
    assert (
        raw == b"".join(struct.pack("<I", len(each)) + each.encode() for each in texts)
        if binary
        else output["data"] == texts
    )


def test_an_unread_answer_counts_against_the_limits_until_its_client_is_dropped(wide):
    body = json.dumps({"images": images(100)}).encode()
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", wide.port))
        deaf.sendall(b"POST /v1/classify?top_k=0 HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        assert deaf.recv(12) == b"HTTP/1.1 200"
        assert wide.metric("tripod_admitted_bytes") > 100 * CLASSES * 8
        until(lambda: wide.metric("tripod_admitted_bytes") == wide.metric("tripod_admitted_requests") == 0, 30)
        received = sum(map(len, iter(lambda: deaf.recv(1 << 20), b"")))
    assert received < 100 * CLASSES * 6
