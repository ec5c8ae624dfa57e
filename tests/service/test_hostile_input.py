"""Cut and corrupted input. The shared server's fixture also checks that none of it cost a process."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.service.test_images import CASES
from tests.support.pictures import encoded

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@st.composite
def damaged(draw, originals):
    data = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, min(len(data), draw(st.sampled_from([64, 400, 10**6])))))
        data[start : start + draw(st.sampled_from([1, 1, 2, 4, 10**6]))] = draw(st.binary(max_size=4))
    return bytes(data)


def frame(datatype, shape, raw):
    tensor = {
        "name": "gpu_0/data_0",
        "datatype": datatype,
        "shape": shape,
        "parameters": {"binary_data_size": len(raw)},
    }
    return json.dumps({"inputs": [tensor]}).ljust(200).encode() + raw


FORM = httpx.Request(
    "POST",
    "/",
    files=[("a", ("a.png", encoded())), ("b", ("b.png", encoded()))],
    headers={"Content-Type": "multipart/form-data; boundary=edge"},
)
FRAMES = [
    frame("FP32", [1, 3, 16, 16], np.ones(768, "<f4").tobytes()),
    frame("BYTES", [2], 2 * (struct.pack("<I", len(encoded())) + encoded())),
]


@quick
@given(damaged([data for data, _ in CASES.values() if len(data) < 20_000]))
def test_images(server, data):
    assert server.post("/v1/classify", content=data).status_code in (200, 400, 413, 415, 422)


@quick
@given(damaged([FORM.read()]))
def test_multipart_bodies(server, data):
    response = server.post("/v1/classify", content=data, headers={"Content-Type": FORM.headers["Content-Type"]})
    assert response.status_code in (200, 400, 413, 415, 422)


@quick
@given(damaged(FRAMES), st.sampled_from(["200", "200", "200", "0", "199", "-1", "99999", "x"]))
def test_tensor_frames(server, data, length):
    response = server.post("/v2/models/probe/infer", content=data, headers={"Inference-Header-Content-Length": length})
    assert response.status_code in (200, 400, 413)


@pytest.mark.needs("schemathesis")
def test_the_openapi_document_tells_the_truth(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "probe"\n"path.model" = "probe"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
    options = ["--seed", "1", "--max-examples", "15", "--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
