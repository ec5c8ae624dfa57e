import base64
import gzip
import subprocess
import zlib
from urllib.parse import quote

import pytest
from pydantic import TypeAdapter
from pytest import approx

from tests.support.pictures import encoded, flat, means
from tripod.api import schemas

PNG = encoded()
TEXT = base64.b64encode(PNG).decode()


def test_the_answer_names_its_model_device_and_labels(server):
    body = server.post("/v1/classify?top_k=2", files={"anything": ("猫.png", PNG)}).json()
    TypeAdapter(schemas.Classification).validate_python(body)
    best = [
        {"index": 3, "label": "red ↘", "score": approx(240, abs=16)},
        {"index": 7, "label": "green ↘", "score": approx(230, abs=16)},
    ]
    assert body == {
        "model": "probe",
        "version": "1",
        "results": [{"name": "猫.png", "device": "cpu", "fallback": False, "predictions": best}],
    }


@pytest.mark.parametrize(("top_k", "count"), [(None, 5), (1, 1), (12, 12), (10**30, 12)])
def test_top_k_is_clipped(server, top_k, count):
    assert len(server.classify(PNG, **({"top_k": top_k} if top_k else {}))["predictions"]) == count


def test_ties_go_to_the_lower_index(server):
    assert [each["index"] for each in server.classify(flat(9), top_k=3)["predictions"]] == [0, 1, 2]


@pytest.mark.parametrize(
    "request_",
    [
        {"content": PNG},
        {"content": PNG, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"content": PNG, "headers": {"Content-Type": "application/json"}},
        {"content": PNG, "headers": {"Content-Type": "multipart/form-data; boundary=x"}},
        {"content": gzip.compress(PNG), "headers": {"Content-Encoding": "gzip"}},
        {"content": zlib.compress(PNG), "headers": {"Content-Encoding": "deflate"}},
        {"content": [PNG[:50], PNG[50:]]},
        {"content": TEXT},
        {"content": "data=" + quote(TEXT, safe="")},
        {"content": b'\xef\xbb\xbf {"images": ["%b"]}' % TEXT.encode()},
        {"files": {"a": (None, PNG)}},
        {"files": {"a": PNG}, "data": {"comment": "hello"}},
        {"json": {"images": [f"data:image/png;base64,{TEXT}"]}},
        {"json": {"images": [base64.encodebytes(PNG).decode().replace("\n", "\r\n")]}},
        {"json": {"images": [base64.urlsafe_b64encode(PNG + b"\xff").decode().rstrip("=")]}},
    ],
)
def test_the_bytes_decide_what_a_body_is(server, request_):
    (result,) = server.post("/v1/classify?top_k=0", **request_).json()["results"]
    assert result["scores"] == approx(means(), abs=8)


def test_results_keep_their_order_and_a_bad_image_fails_alone(server):
    files = [("f", (f"{grey}.png", flat(grey) if grey != 7 else b"notes")) for grey in range(40)]
    results = server.post("/v1/classify?top_k=1", files=files).json()["results"]
    assert results.pop(7)["error"]["code"] == "not_an_image"
    assert [(r["name"], r["predictions"][0]["score"]) for r in results] == [
        (f"{g}.png", g) for g in range(40) if g != 7
    ]


@pytest.mark.parametrize(
    ("query", "request_", "status", "code", "mention"),
    [
        ("", {}, 400, "empty_image", "--data-binary"),
        ("", {"json": {"images": []}}, 400, "empty_image", "no image"),
        ("", {"json": {"image": TEXT}}, 400, "bad_request", '{"images"'),
        ("", {"json": {"images": [TEXT], "top_k": 1}}, 400, "bad_request", "?top_k="),
        ("", {"json": {"images": ["!!"]}}, 400, "bad_request", "base64"),
        ("", {"json": {"images": ["https://example.invalid/a.jpg"]}}, 415, "not_an_image", "never fetches"),
        ("", {"content": "{"}, 400, "bad_request", "JSON"),
        ("", {"content": "cat.jpg"}, 415, "not_an_image", "--data-binary"),
        ("", {"content": PNG[:90]}, 422, "damaged_image", "send it again"),
        ("", {"files": [("a", b"text"), ("b", PNG[:90])]}, 415, "not_an_image", "JPEG"),
        ("", {"files": {"a": PNG}, "data": {"model": "other"}}, 400, "bad_request", "?model="),
        ("", {"content": PNG, "headers": {"Content-Encoding": "br"}}, 400, "bad_request", "gzip"),
        ("", {"content": gzip.compress(PNG)[:-9], "headers": {"Content-Encoding": "gzip"}}, 400, "bad_request", "cut"),
        ("top_k=-1", {"content": PNG}, 400, "bad_request", "whole number"),
        ("topk=1", {"content": PNG}, 400, "bad_request", "did you mean top_k"),
        ("model=x", {"content": PNG}, 404, "model_not_found", "probe"),
        ("device=cuda", {"content": PNG}, 404, "device_not_found", "cpu"),
    ],
)
def test_a_mistake_gets_its_cause_and_remedy(server, query, request_, status, code, mention):
    response = server.post(f"/v1/classify?{query}", **request_)
    problem = TypeAdapter(schemas.Problem).validate_python(response.json())
    assert response.headers["content-type"] == "application/problem+json"
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert mention in problem["detail"]


@pytest.mark.needs("curl")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_curl_without_binary_is_told_so(server, tmp_path, kind):
    (tmp_path / "image").write_bytes(encoded(kind=kind))
    command = ["curl", "-s", "--noproxy", "*", "-d", f"@{tmp_path / 'image'}", f"{server.url}/v1/classify"]
    assert b"--data-binary" in subprocess.check_output(command)


def test_routes_describe_the_server(server):
    health = TypeAdapter(schemas.Health).validate_python(server.get("/health").json())
    assert (health["status"], health["devices"][0]["state"], health["devices"][0]["models"]) == (
        "ok",
        "ready",
        ["probe"],
    )
    (model,) = TypeAdapter(schemas.Models).validate_python(server.get("/v1/models").json())["models"]
    assert (model["input"]["name"], model["input"]["shape"], model["classes"]) == ("gpu_0/data_0", [-1, 3, 16, 16], 12)
    assert [model["recipe"][key]["origin"] for key in ("range", "channel_order")] == ["settings", "guess"]
    assert server.http.head("/health/ready").status_code == 200
    assert server.get("/nowhere").json()["code"] == "not_found"
    assert server.get("/v1/classify").headers["allow"] == "POST"
    assert server.post("/v1/models/probe/unload").json()["code"] == "forbidden"


def test_metrics_count_what_happened(server):
    names = [
        'tripod_images_total{device="cpu"',
        'tripod_errors_total{code="not_an_image"',
        'tripod_stage_seconds_count{stage="queue"',
    ]
    before = [server.metric(name) for name in names]
    server.post("/v1/classify", files=[("a", PNG), ("b", PNG), ("c", b"text")])
    assert [server.metric(name) - was for name, was in zip(names, before, strict=True)] == [2, 1, 2]


def test_the_server_process_holds_no_vendor_runtime(server):
    libraries = " ".join(each.path for each in server.family()[0].memory_maps())
    assert "numpy" in libraries
    assert [name for name in ("onnxruntime", "libtorch", "pyopencl") if name in libraries] == []
