"""Other servers' clients, unmodified."""

import asyncio
import base64
import json
import subprocess

import numpy as np
import pytest
from pytest import approx

from tests.support.pictures import encoded, flat, means

INPUT = "gpu_0/data_0"
TENSOR = np.random.default_rng(0).uniform(0, 255, (3, 3, 16, 16)).astype(np.float32)
EXPECTED = TENSOR.reshape(3, 3, 2, 8, 2, 8).mean(axis=(3, 5)).reshape(3, 12)


@pytest.fixture
def triton(server):
    import tritonclient.http

    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield tritonclient.http, client


@pytest.mark.needs("tritonclient")
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("classes", [0, 2])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_triton_infers(triton, binary, classes, compression):
    http, client = triton
    tensor = http.InferInput(INPUT, TENSOR.shape, "FP32").set_data_from_numpy(TENSOR, binary_data=binary)
    output = http.InferRequestedOutput("scores", binary_data=binary, class_count=classes)
    result = client.infer(
        "probe",
        [tensor],
        "1",
        [output],
        "7",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert (result.get_response()["id"], result.get_response()["parameters"]["device"]) == ("7", "cpu")
    if not classes:
        assert result.as_numpy("scores") == approx(EXPECTED, abs=1e-3)
        return
    for row, expected in zip(result.as_numpy("scores"), EXPECTED, strict=True):
        fields = [(each.decode() if binary else each).split(":") for each in row]
        assert [int(index) for _, index, _ in fields] == np.argsort(-expected)[:2].tolist()
        assert float(fields[0][0]) == approx(expected.max(), abs=1e-3)
        assert fields[0][2].startswith(("red", "green", "blue")[expected.argmax() // 4])


@pytest.mark.needs("tritonclient")
def test_triton_sends_image_files(triton):
    http, client = triton
    files = http.InferInput(INPUT, [2], "BYTES").set_data_from_numpy(np.array([encoded(), flat(5)], object))
    assert client.infer("probe", [files]).as_numpy("scores") == approx(np.array([means(), [5] * 12]), abs=8)


@pytest.mark.needs("tritonclient")
def test_triton_reads_metadata_and_errors(triton):
    http, client = triton
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("probe")
    assert not client.is_model_ready("other") and not client.is_model_ready("probe", "2")
    assert "classification" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("probe")["inputs"] == [
        {"name": INPUT, "datatype": "FP32", "shape": [-1, 3, 16, 16]}
    ]
    assert client.get_model_config("probe")["input"][0]["format"] == "FORMAT_NCHW"
    assert [(each["name"], each["state"]) for each in client.get_model_repository_index()] == [("probe", "READY")]
    with pytest.raises(http.InferenceServerException, match=f"its input is '{INPUT}'"):
        client.infer("probe", [http.InferInput("input", TENSOR.shape, "FP32").set_data_from_numpy(TENSOR)])
    with pytest.raises(http.InferenceServerException, match="--allow-model-control"):
        client.load_model("probe")


@pytest.mark.needs("kserve")
@pytest.mark.parametrize("binary", [True, False])
def test_kserve(server, binary):
    import kserve

    async def ask():
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        assert await client.is_server_live(server.url) and await client.is_server_ready(server.url)
        assert await client.is_model_ready(server.url, "probe")
        tensor = kserve.InferInput(INPUT, list(TENSOR.shape), "FP32")
        tensor.set_data_from_numpy(TENSOR, binary_data=binary)
        response = await client.infer(server.url, kserve.InferRequest("probe", [tensor]), model_name="probe")
        await client.close()
        return response.outputs[0].as_numpy()

    assert asyncio.run(ask()) == approx(EXPECTED, abs=1e-3)


def test_a_bare_tensor_and_base64_files(server):
    bare = server.post(
        "/v2/models/probe/infer", content=TENSOR[0].tobytes(), headers={"Inference-Header-Content-Length": "0"}
    )
    assert np.frombuffer(bare.content[-48:], "<f4") == approx(EXPECTED[0], abs=1e-3)
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(flat(5)).decode()]}
    assert server.post("/v2/models/probe/infer", json={"inputs": [tensor]}).json()["outputs"][0]["data"] == [5] * 12


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        ({"shape": [1, 16, 16, 3]}, "[-1, 3, 16, 16]"),
        ({"data": [1, 2]}, "768"),
        ({"data": [None] * 768}, "NaN"),
        ({"data": [3e38] * 768}, "not finite"),
        ({"datatype": "UINT8"}, "send FP32"),
    ],
)
def test_a_bad_tensor_is_explained(server, change, mention):
    tensor = {"name": INPUT, "datatype": "FP32", "shape": [1, 3, 16, 16], "data": [1] * 768} | change
    response = server.post("/v2/models/probe/infer", json={"inputs": [tensor]})
    assert (response.status_code, response.headers["content-type"]) == (400, "application/json")
    assert mention in response.json()["error"]


@pytest.mark.needs("curl")
@pytest.mark.parametrize("form", [["-T", "photo.jpg"], ["-F", "data=@photo.jpg"], ["--data-binary", "@photo.jpg"]])
@pytest.mark.parametrize("path", ["probe", "probe/1.0"])
def test_torchserve_with_curl(server, tmp_path, form, path):
    (tmp_path / "photo.jpg").write_bytes(encoded(kind="JPEG"))
    text = subprocess.check_output(
        ["curl", "-s", "--noproxy", "*", *form, f"{server.url}/predictions/{path}"], cwd=tmp_path
    )
    assert list(json.loads(text)) == ["red ↘", "green ↘", "red ↖", "blue ↙", "green ↗"]


def test_torchserve_health_and_errors(server):
    assert server.get("/ping").json() == {"status": "Healthy"}
    assert server.post("/predictions/probe", content=encoded()).headers["Tripod-Device"] == "cpu"
    missing = server.post("/predictions/other", content=encoded()).json()
    assert (missing["code"], missing["type"]) == (404, "ModelNotFoundException")
    assert server.post("/predictions/probe", content=b"text").json()["code"] == 400
