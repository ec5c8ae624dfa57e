import json
import re
import ssl
import subprocess

import pytest

from tests.support.pictures import flat
from tests.support.processes import serving, tripod, until
from tripod.config import load_settings

OPEN = {"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/ping"}


@pytest.fixture(scope="module")
def locked(probe, tmp_path_factory):
    key = tmp_path_factory.mktemp("key") / "key.txt"
    key.write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    flags = ["--api-key-file", key, "--cors-origin", "https://app.example", "--log-format", "json", "--access-log"]
    with serving(probe, "--device", "cpu", *flags) as server:
        yield server


def test_every_route_but_the_probes_needs_the_key(locked):
    paths = locked.get("/openapi.json", headers={"X-API-Key": "s3cret"}).json()["paths"]
    assert len(paths) > 25
    for path, methods in {**paths, "/docs": ["get"], "/openapi.json": ["get"], "/nowhere": ["get"]}.items():
        for method in methods:
            url = re.sub(r"{\w+}", "probe", path.replace("{version}", "1"))
            for headers in ({}, {"Authorization": "Bearer s3cre"}, {"X-API-Key": ""}):
                assert locked.http.request(method, url, headers=headers).status_code == (200 if path in OPEN else 401)
            assert locked.http.request(method, url, headers={"Authorization": "bearer s3cret"}).status_code != 401, path
    assert locked.get("/").status_code == locked.get("/static/console.css").status_code == 200
    assert locked.get("/static/..%2Fconfig.py").status_code == 404
    assert "s3cret" not in locked.log


def test_a_password_opens_the_docs_and_nothing_else(locked):
    assert "Tripod API" in locked.get("/docs", auth=("", "s3cret")).text
    assert locked.get("/v1/models", auth=("", "s3cret")).status_code == 401


def test_cors_is_off_unless_configured(server, locked):
    def allowed(target, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return target.http.options("/v1/classify", headers=headers).headers.get("access-control-allow-origin")

    assert allowed(locked, "https://app.example") == "https://app.example"
    assert allowed(locked, "https://other.example") is allowed(server, "https://app.example") is None


def test_log_lines_are_json_with_the_request_id(locked):
    response = locked.get("/v1/models/a%0Aforged", headers={"X-API-Key": "s3cret", "X-Request-ID": "trace-1"})
    assert response.headers["x-request-id"] == "trace-1"
    until(lambda: "trace-1" in locked.log)
    (line,) = (each for each in map(json.loads, locked.log.splitlines()) if each.get("request_id") == "trace-1")
    assert (line["status"], line["path"]) == (404, "/v1/models/a\nforged")


@pytest.mark.needs("openssl")
def test_tls(probe, tmp_path):
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    names = ["-subj", "/CN=tripod", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, *names], check=True
    )
    trust = ssl.create_default_context(cafile=cert)
    with serving(probe, "--device", "cpu", "--tls-cert", cert, "--tls-key", key, verify=trust) as server:
        assert server.url.startswith("https://")
        assert server.classify(flat(3), top_k=0)["scores"] == [3] * 12
    assert "--tls-cert" in tripod("serve", probe, "--port", 0, "--tls-cert", key).stderr


@pytest.mark.parametrize(
    ("host", "key", "warned"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("127.0.0.1", None, False)]
)
def test_an_open_server_beyond_loopback_is_warned_of(caplog, host, key, warned):
    from tripod.server.main_process import warn_if_open

    warn_if_open(host, load_settings({"api_key": key}))
    assert ("--api-key" in caplog.text) == warned


def test_a_port_in_use_is_explained(server, probe):
    done = tripod("serve", probe, "--port", server.port)
    assert done.returncode == 1
    assert "choose another --port" in done.stderr
