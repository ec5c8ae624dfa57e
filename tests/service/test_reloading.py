"""SIGHUP's keys, certificates and log rotation, and the prediction log's lines, on one server with two fronts."""

import base64
import hashlib
import itertools
import json
import os
import queue
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import grpc
import httpx
import psutil
import pytest
import tomlkit

from tests.support.pictures import encoded, flat
from tests.support.processes import serving, until
from tripod.api.oip.grpc_calls import INFERENCE
from tripod.config import Settings
from tripod.errors import UserError
from tripod.inference.keys import add_key
from tripod.protos import message
from tripod.server.credentials import read_credentials

pytestmark = pytest.mark.needs("openssl")

PICTURE = encoded()
IMAGE = {"name": "files", "datatype": "BYTES", "shape": [1]}
EC = "-newkey ec -pkeyopt ec_paramgen_curve:P-256"


def certify(folder, name, kind):
    """Writes NAME.pem, and that certificate and its key to the server's files."""
    command = f"openssl req -x509 {kind} -keyout key.pem -out cert.pem -subj /CN={name}"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    (folder / f"{name}.pem").write_bytes((folder / "cert.pem").read_bytes())


class Site:
    """The server, its files, and the key that its clients use now."""

    def __init__(self, server, folder, key):
        self.server, self.folder, self.key = server, folder, key

    def reload(self):
        before = self.server.log.count("Reloaded")
        self.server.process.send_signal(signal.SIGHUP)
        until(lambda: self.server.log.count("Reloaded") > before)

    def trusted(self, names):
        return "".join((self.folder / f"{name}.pem").read_text() for name in names)

    def client(self, *names):
        trust = ssl.create_default_context(cadata=self.trusted(names or ("old", "new")))
        return httpx.Client(base_url=self.server.url, verify=trust, timeout=120, trust_env=False)

    def channel(self, *names):
        trust = grpc.ssl_channel_credentials(self.trusted(names or ("old", "new")).encode())
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.secure_channel(f"127.0.0.1:{self.server.grpc_port}", trust, options)

    def headers(self, request_id, key=None):
        return {"x-api-key": key or self.key, "x-request-id": request_id}

    def post(self, client, request_id, path="/v1/classify", key=None, **options):
        options = options or {"content": PICTURE}
        return client.post(path, headers=self.headers(request_id, key), **options)

    def infer(self, channel, request_id):
        call = channel.unary_unary(f"/{INFERENCE}/ModelInfer")
        call(infer_request(), metadata=[*self.headers(request_id).items()], timeout=120)

    def lines(self, prefix):
        text = "".join(path.read_text().rpartition("\n")[0] + "\n" for path in sorted(self.folder.glob("log*")))
        return [
            line for line in map(json.loads, filter(None, text.split("\n"))) if line["request_id"].startswith(prefix)
        ]

    def each_front(self):
        """Stops one front at a time, so that new HTTP connections go to the other."""
        fronts = self.server.fronts()
        assert len(fronts) == 2
        for front in fronts:
            front.suspend()
            try:
                until(lambda front=front: front.status() == "stopped")
                yield
            finally:
                front.resume()


def infer_request():
    image = {**IMAGE, "contents": {"bytes_contents": [PICTURE]}}
    return message("inference.InferRequest")(model_name="probe", inputs=[image]).SerializeToString()


@pytest.fixture(scope="module")
def site(probe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reloading")
    certify(folder, "new", f"{EC} -nodes")
    (folder / "key.pem").rename(folder / "new-key.pem")
    certify(folder, "old", "-newkey rsa:2048 -nodes")
    key = add_key(folder / "keys.toml", "first", None, control=False)
    files = "--access-file keys.toml --tls-cert cert.pem --tls-key key.pem --prediction-log log"
    with serving(probe, "--device", "cpu", "--fronts", 2, "--grpc-port", 0, *files.split(), cwd=folder) as server:
        yield Site(server, folder, key)


@pytest.fixture
def client(site):
    with site.client() as opened:
        yield opened


def counted(site, client, series):
    text = client.get("/metrics", headers=site.headers("metrics")).text
    return sum(float(line.rpartition(" ")[2]) for line in text.splitlines() if line.startswith(series))


def test_the_log_has_a_line_for_each_result_as_it_was_answered(site, client):
    files = [("a", ('a "b"\n.png', PICTURE)), ("b", ("bad.png", b"text")), ("c", ("grey.png", flat(9)))]
    began = datetime.now(UTC)
    response = site.post(client, "each", "/v1/classify?top_k=2&region=0,0,8,8&region=8,8,8,8", files=files)
    answered = [each for each in response.json()["results"] if "error" not in each]
    lines = until(lambda: len(found := site.lines("each")) >= 4 and found)
    assert all(began <= datetime.fromisoformat(line.pop("time")) <= datetime.now(UTC) for line in lines)
    shared = {"request_id": "each", "key": "first", "model": "probe", "version": "1"}
    hashes = [hashlib.sha256(data).hexdigest() for data in (PICTURE, PICTURE, flat(9), flat(9))]
    assert lines == [{**shared, "sha256": digest, **each} for digest, each in zip(hashes, answered, strict=True)]


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("/v1/classify", "red ↘"),
        ("/v1/classify?top_k=0", "red ↘"),
        ("/v1/classify?top_k=0&classes=1&classes=10", "blue ↙"),
        ("/v1/classify?classes=1&classes=10", "blue ↙"),
        ("/v1/classify?min_score=250", ""),
        ("/predictions/probe", "red ↘"),
        ("/v2/models/probe/infer", "red ↘"),
        ("gRPC", "red ↘"),
    ],
)
def test_every_protocol_logs_and_counts_the_best_label(site, client, path, label):
    series, request_id = f'tripod_predictions_total{{label="{label}",model="probe",version="1"}}', os.urandom(8).hex()
    before = counted(site, client, series)
    if path == "gRPC":
        with site.channel() as channel:
            site.infer(channel, request_id)
    else:
        tensor = {"json": {"inputs": [{**IMAGE, "data": [base64.b64encode(PICTURE).decode()]}]}}
        site.post(client, request_id, path, **(tensor if "infer" in path else {})).raise_for_status()
    (line,) = until(lambda: site.lines(request_id))
    assert [each["label"] for each in line["predictions"][:1]] == [label] * bool(label)
    assert (line["sha256"], line["device"]) == (hashlib.sha256(PICTURE).hexdigest(), "cpu")
    assert line.get("raw", False) == (path in ("gRPC", "/v2/models/probe/infer"))
    until(lambda: counted(site, client, series) == before + 1)


@contextmanager
def under_load(site):
    """Clients of HTTP and gRPC, on lasting and on new connections. Gives their answered ids and a way to await more."""
    answered, is_running = {}, True

    def run(name, connect, send, per_connection):
        ids = answered[name] = []
        while is_running:
            with connect() as connection:
                for _ in itertools.takewhile(lambda _: is_running, range(per_connection)):
                    send(connection, request_id := f"load-{name}-{len(ids)}")
                    ids.append(request_id)

    def carry_on():
        before = {name: len(ids) for name, ids in answered.items()}
        until(lambda: any(each.done() for each in clients) or all(len(answered[n]) > c + 3 for n, c in before.items()))

    ways = {
        "http": (site.client, lambda client, request_id: site.post(client, request_id).raise_for_status()),
        "grpc": (site.channel, site.infer),
    }
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(run, f"{name}{most}", *way, most) for name, way in ways.items() for most in (1, 10**9)]
        try:
            until(lambda: len(answered) == 4)
            carry_on()
            yield answered, carry_on
            carry_on()
        finally:
            is_running = False
    for each in clients:
        each.result()


def test_a_key_a_certificate_and_the_log_are_rotated_under_load_and_no_request_is_lost(site):
    folder, old_key, requests = site.folder, site.key, queue.SimpleQueue()
    with under_load(site) as (answered, carry_on), site.channel("old") as lasting:
        call = lasting.stream_stream(f"/{INFERENCE}/ModelStreamInfer")
        stream = call(iter(requests.get, None), metadata=[("x-api-key", old_key)], timeout=120)
        requests.put(infer_request())
        assert b"probe" in next(stream)

        new_key = add_key(folder / "keys.toml", "second", None, control=False)
        (folder / "cert.pem").write_bytes((folder / "new.pem").read_bytes())
        (folder / "key.pem").write_bytes((folder / "new-key.pem").read_bytes())
        (folder / "log").rename(folder / "log.1")
        site.reload()
        site.key = new_key
        carry_on()
        keys = tomlkit.parse((folder / "keys.toml").read_text())
        del keys["first"]
        (folder / "keys.toml").write_text(keys.as_string())
        site.reload()

        requests.put(infer_request())
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(stream)
        requests.put(None)

    ids = sorted(each for ids in answered.values() for each in ids)
    until(lambda: len(site.lines("load")) >= len(ids))
    assert sorted(line["request_id"] for line in site.lines("load")) == ids
    assert '"key":"first"' in (folder / "log.1").read_text() and '"key":"second"' in (folder / "log").read_text()
    for _ in site.each_front():
        with site.client("new") as client:
            assert [site.post(client, "after", key=key).status_code for key in (old_key, new_key)] == [401, 200]
    for _ in range(8):  # The system shares gRPC's connections among the fronts at random.
        with site.channel("new") as channel:
            site.infer(channel, "after")


def test_a_certificate_that_only_http_could_use_is_refused_for_both(site, client):
    certify(site.folder, "odd", "-newkey ed448 -nodes")
    site.reload()
    assert "Keeping the old certificate: gRPC cannot use" in site.server.log
    site.post(client, "odd").raise_for_status()


def test_broken_files_keep_the_old_keys_and_certificate_even_for_a_front_that_starts_later(site):
    (site.folder / "keys.toml").write_text("[half")
    (site.folder / "key.pem").write_text("")
    site.reload()
    assert "Keeping the old keys: keys.toml is not valid TOML" in site.server.log
    assert "Keeping the old certificate: cannot use --tls-cert" in site.server.log
    (lost := site.server.fronts()[0]).kill()
    until(lambda: len(fronts := site.server.fronts()) == 2 and lost not in fronts)
    # Only a front that has started listens on gRPC's port too.
    port = site.server.grpc_port
    until(lambda: sum(each.status == "LISTEN" and each.laddr.port == port for each in psutil.net_connections()) == 2)
    for _ in site.each_front():
        with site.client() as client:
            assert [site.post(client, "kept", key=key).status_code for key in ("wrong", site.key)] == [401, 200]


def test_a_key_with_a_passphrase_is_refused_and_not_asked_about(tmp_path):
    certify(tmp_path, "locked", f"{EC} -passout pass:secret")
    with pytest.raises(UserError, match="passphrase"):
        read_credentials(Settings(tls_cert=tmp_path / "cert.pem", tls_key=tmp_path / "key.pem"))
