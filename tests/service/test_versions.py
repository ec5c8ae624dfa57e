"""Version folders on every protocol, and moving between them under load."""

import base64
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.pictures import flat
from tests.support.processes import serving, until
from tests.support.repository import ask, put, rescan, truncated, versions

TENSOR = {"inputs": [{"name": "gpu_0/data_0", "datatype": "FP32", "shape": [1, 3, 16, 16], "data": [1] * 768}]}


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    versions(folder / "pets", 1, 2, 10)
    versions(folder / "late", 3, 4)
    versions(folder / "held", 1, 2, 3, config="version_policy: { specific: { versions: [1, 2] } }")
    versions(folder / "both", 1, 2, 3, config="version_policy { latest { num_versions: 2 } }")
    versions(folder / "every", 1, 2, config="version_policy: { all: {} }")
    put(folder / "plain.onnx", 7)
    with serving(folder, "--device", "cpu") as server:
        yield server


@pytest.mark.parametrize(
    ("name", "default", "in_memory"), [("held", "2", ["1", "2"]), ("both", "3", ["2", "3"]), ("every", "2", ["1", "2"])]
)
def test_the_policy_chooses_the_default_and_what_is_loaded(pets, name, default, in_memory):
    model = pets.get(f"/v1/models/{name}").json()
    assert [number for number, each in model["version_states"].items() if each["state"] == "ready"] == in_memory
    assert ask(pets, name) == (default, int(default))


@pytest.mark.parametrize(
    ("name", "asked", "version", "gain"),
    [
        ("pets", None, "10", 10),
        ("pets", "1", "1", 1),
        ("pets", "2", "2", 2),
        ("late", "1", "4", 4),
        ("late", "3", "3", 3),
        ("plain", "1", "1", 7),
    ],
)
def test_every_protocol_names_the_version_whose_weights_answered(pets, name, asked, version, gain):
    assert ask(pets, name, **({"version": asked} if asked else {})) == (version, gain)
    body = {"images": [base64.b64encode(flat(1)).decode()], "version": asked}
    assert pets.post(f"/v1/classify?model={name}", json=body).json()["version"] == version
    answer = pets.post(f"/v2/models/{name}{f'/versions/{asked}' if asked else ''}/infer", json=TENSOR).json()
    assert (answer["model_version"], answer["outputs"][0]["data"]) == (version, [gain] * 12)
    answer = pets.post(f"/predictions/{name}{f'/{asked}.0' if asked else ''}", content=flat(1))
    assert (answer.headers["Tripod-Version"], set(answer.json().values())) == (version, {gain})
    assert pets.metric(f'tripod_model_requests_total{{model="{name}",status="200",version="{version}"}}') >= 3
    assert pets.metric(f'tripod_model_request_seconds_count{{model="{name}",version="{version}"}}') >= 3


def test_versions_are_listed_in_order_and_an_absent_one_is_refused(pets):
    model = pets.get("/v1/models/pets").json()
    assert (model["version"], model["versions"], model["state"]) == ("10", ["1", "2", "10"], "ready")
    assert pets.get("/v1/models/pets?version=2").json()["version"] == "2"
    assert pets.get("/v2/models/pets").json()["versions"] == ["1", "2", "10"]
    for path in ("/v1/classify?model=pets&version=3", "/v2/models/pets/versions/3/infer", "/predictions/pets/3.0"):
        refused = pets.post(path, content=flat(1))
        assert (refused.status_code, "1, 2, 10" in refused.text) == (404, True)
    assert pets.post("/predictions/plain/2.5", content=flat(1)).status_code == 200


def test_errors_are_counted_by_model_and_unknown_names_make_no_series(pets):
    pets.post("/v1/classify?model=plain", files=[("a", b"text"), ("b", flat(1))])
    pets.post("/v1/classify?model=plain", content=b"text")
    pets.post("/v1/classify?model=nobody", content=flat(1))
    assert pets.metric('tripod_model_errors_total{code="not_an_image",model="plain"') == 2
    assert pets.metric('tripod_model_requests_total{model="plain",status="415"') == 1
    assert "nobody" not in pets.get("/metrics").text


def test_torchserve_lists_the_models_in_pages(pets):
    first = pets.get("/models?limit=4").json()
    rest = pets.get("/models", params={"next_page_token": first["nextPageToken"]}).json()
    names = [each["modelName"] for each in first["models"] + rest["models"]]
    assert (names, "nextPageToken" in rest) == (["both", "every", "held", "late", "pets", "plain"], False)
    assert pets.get("/models?limit=many").json()["type"] == "BadRequestException"


@contextmanager
def asking(server, clients=8):
    """Fails on any refusal, and on any answer whose version is not that of its weights."""
    seen, stop = [], threading.Event()

    def client(number):
        while not stop.is_set():
            version, gain = ask(server, "pets", **({"version": "2"} if number == 0 and "3" in seen else {}))
            assert int(version) == gain
            seen.append(version)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, number) for number in range(clients)]
        try:
            yield seen
        finally:
            stop.set()
    for each in running:
        each.result()


@pytest.mark.parametrize("flags", [("--fronts", 1), ("--fronts", 2), ("--memory-limit", "3MiB")], ids=str)
def test_a_version_is_shipped_and_rolled_back_under_load(tmp_path, flags):
    """Under the limit, only one version fits at a time."""
    versions(tmp_path / "pets", 2, ballast=2048)
    with serving(tmp_path, "--device", "cpu", "--allow-model-control", *flags) as server, asking(server) as seen:
        versions(tmp_path / "pets", 3, ballast=2048)
        for asked, expected in [(None, "3"), ("2", "2"), ("3", "3"), ("2", "2")]:
            done = server.post("/v1/models/pets/load", params={"version": asked} if asked else {})
            assert (done.status_code, done.json()["default_version"]) == (200, expected), done.text
            assert {ask(server, "pets") for _ in range(4)} == {(expected, int(expected))}
            enough = len(seen) + 20
            until(lambda enough=enough: len(seen) > enough)
        absent = server.post("/v1/models/pets/load?version=1")
        assert (absent.status_code, "it has: 2, 3" in absent.text) == (404, True)
        rescan(server)
        assert ask(server, "pets") == ("2", 2), "a rescan undid the roll-back"
        memory = server.device("cpu")["memory"]
        assert 0 < memory["used_bytes"] <= memory["limit_bytes"]


def test_a_broken_version_leaves_the_one_before_it_serving(tmp_path):
    versions(tmp_path / "pets", 1, 2)
    truncated(tmp_path / "pets/3/model.onnx")
    with serving(tmp_path, "--device", "cpu", "--allow-model-control") as server:
        assert (ask(server, "pets"), server.health()) == (("2", 2), "degraded")
        assert "pets version 3 is broken, so the default is version 2" in server.log
        assert server.post("/v1/classify?version=3", content=flat(1)).json()["code"] == "model_unavailable"
        refused = server.post("/v1/models/pets/load")
        assert (refused.status_code, "still serving" in refused.text) == (422, True)
        assert server.post("/v1/models/pets/load?version=7").status_code == 404
        shutil.rmtree(tmp_path / "pets/3")
        assert server.post("/v1/models/pets/load?version=1").status_code == 200
        truncated(tmp_path / "pets/3/model.onnx")
        rescan(server)
        shutil.rmtree(tmp_path / "pets/3")
        rescan(server)
        assert ask(server, "pets") == ("1", 1), "a broken version undid the roll-back"
        versions(tmp_path / "pets", 3)
        rescan(server)
        assert (ask(server, "pets"), server.health()) == (("3", 3), "ok")


def test_a_version_has_its_models_settings_and_its_own(tmp_path):
    versions(tmp_path / "pets", 1, 2, settings=None)
    (tmp_path / "pets/tripod.toml").write_text('range = [0, 255]\nactivation = "none"')
    (tmp_path / "pets/2/tripod.toml").write_text("range = [0, 510]")
    with serving(tmp_path / "pets", "--device", "cpu") as server:
        assert [ask(server, "pets", version=number) for number in "12"] == [("1", 1), ("2", 4)]
