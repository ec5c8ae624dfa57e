"""What a served folder holds besides sound models, and following it as it changes."""

import asyncio
import os
import shutil
import time

import pytest

from tests.support.pictures import flat
from tests.support.processes import busy, serving, tripod, until
from tests.support.repository import ask, loaded, put, rescan, states, truncated, versions
from tripod.config import Settings
from tripod.inference.service import Service
from tripod.supervisor import catalogue

FOREIGN = {
    "chain/config.pbtxt": ('platform: "ensemble"\nensemble_scheduling { step [{ model_name: "good" }] }', "ensemble"),
    "script/1/model.py": ("import os", "Python code"),
    "engine/1/model.plan": ("ftrt", "TensorRT"),
    "intel/1/model.xml": ("<net/>", "OpenVINO"),
    "frozen.pb": ("", "TensorFlow model"),
    "hollow/1/notes.txt": ("", "holds no model file"),
    "good.pt": ("", "rename one"),
    "weights.bak": ("", "not named like a model"),
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    put(folder / "good.onnx", 3)
    truncated(folder / "cut.onnx")
    put(folder / "endless.onnx", float("inf"))
    put(folder / "mislabelled.onnx", settings='labels = ["one"]')
    versions(folder / "misconfigured", 1, config='name: "x"\nmax_batch_size: eight')
    versions(folder / "absent", 1, config="version_policy { specific { versions: 5 } }")
    for path, (text, _) in FOREIGN.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    (folder / "chain/1").mkdir()
    (folder / "dangling.onnx").symlink_to("nowhere")
    (folder / os.fsdecode(b"caf\xe9.onnx")).touch()
    with serving(folder, "--device", "cpu") as server:
        yield server


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cut", "cut.onnx"),
        ("endless", "no finite scores"),
        ("mislabelled", "1 labels"),
        ("misconfigured", "config.pbtxt cannot be read (2:"),
        ("absent", "names 5, but the versions are 1"),
    ],
)
def test_a_broken_model_is_skipped_with_its_reason_everywhere(mixed, name, cause):
    assert ask(mixed, "good") == ("1", 3)
    health = mixed.get("/health").json()
    (listed,) = [each for each in mixed.get("/v1/models").json()["models"] if each["name"] == name]
    (failed,) = [each for each in health["failed_models"] if each["name"] == name]
    (indexed,) = [each for each in mixed.post("/v2/repository/index").json() if each["name"] == name]
    refused = mixed.post(f"/v1/classify?model={name}", content=flat(1))
    assert (health["status"], listed["state"], listed["ready"], refused.status_code) == (
        "degraded",
        "failed",
        False,
        503,
    )
    texts = [mixed.log, mixed.get(f"/v1/models/{name}").json()["reason"], refused.json()["detail"]]
    assert all(cause in text for text in [*texts, listed["reason"], failed["reason"], indexed["reason"]])
    assert mixed.metric(f'tripod_model_failed{{model="{name}"') == 1
    assert mixed.get(f"/v2/models/{name}/ready").status_code == 503


@pytest.mark.parametrize("path", FOREIGN)
def test_what_is_no_model_gets_a_line_that_says_why(mixed, path):
    name, cause = path.partition("/")[0], FOREIGN[path][1]
    assert any(name in line and cause in line for line in mixed.log.splitlines())
    assert cause in {each["name"]: each["reason"] for each in mixed.get("/v1/models").json()["skipped"]}[name]
    assert cause in mixed.get(f"/v2/models/{name}").json()["error"]


def test_only_what_can_answer_is_offered(mixed):
    assert mixed.post("/v1/classify?model=other", content=flat(1)).json()["detail"].endswith("those served are: good")
    assert [each["modelName"] for each in mixed.get("/models").json()["models"]] == ["good"]
    assert mixed.metric("tripod_skipped_entries") == len(FOREIGN) + 2


def test_a_named_source_must_be_sound_and_a_folder_must_hold_something_that_is(tmp_path):
    good, cut = put(tmp_path / "one/good.onnx"), truncated(tmp_path / "two/cut.onnx")
    for sources in ([good, cut], [cut.parent]):
        done = tripod("serve", *sources, "--port", 0, "--device", "cpu")
        assert (done.returncode, "cut.onnx" in done.stderr.splitlines()[-1]) == (1, True)


def test_a_file_that_cannot_be_imported_does_not_make_the_only_model_need_its_name(tmp_path):
    put(tmp_path / "good.onnx")
    truncated(tmp_path / "cut.onnx")
    with serving(tmp_path, "--device", "cpu") as server:
        assert server.post("/v1/classify", content=flat(1)).json()["model"] == "good"


def test_an_unexpected_exception_in_one_import_fails_only_that_model(tmp_path, monkeypatch):
    async def prepare(name, *arguments, real=catalogue.prepare, **options):
        if name == "odd":
            raise IndexError("list index out of range")
        return await real(name, *arguments, **options)

    async def defaults():
        async with Service(Settings(model=[str(tmp_path)], device=["cpu"], decoders=1)) as front:
            return {name: model.default for name, model in front.routes.models.items()}

    put(tmp_path / "good.onnx")
    put(tmp_path / "odd.onnx")
    monkeypatch.setattr(catalogue, "prepare", prepare)
    found = asyncio.run(defaults())
    assert (found["good"].state, found["odd"].state) == ("ready", "failed")
    assert "odd.onnx failed unexpectedly (IndexError: list index out of range)" in found["odd"].reason


def test_a_failed_first_load_speaks_of_no_old_model(tmp_path):
    put(tmp_path / "good.onnx")
    put(tmp_path / "endless.onnx", float("inf"))
    with serving(tmp_path, "--device", "cpu", "--allow-model-control") as server:
        truncated(tmp_path / "cut.onnx")
        for name in ("cut", "endless"):
            refused = server.post(f"/v1/models/{name}/load")
            assert (refused.status_code, "old model" in refused.text) == (422, False)


def test_the_index_says_loading_during_the_start(probe, faulty, tmp_path):
    (tmp_path / "loading").touch()
    with serving(probe, "--device", "faulty", env=faulty, wait=False) as server:
        (entry,) = until(lambda: server.post("/v2/repository/index").json())
        assert (entry["state"], entry["reason"]) == ("LOADING", "the server is starting")
        (tmp_path / "loading").unlink()


@pytest.mark.parametrize("fronts", [1, 2])
def test_sighup_follows_the_folder_and_loses_no_request(tmp_path, fronts):
    folder = tmp_path / "models"
    put(folder / "kept.onnx")
    put(folder / "gone.onnx")
    truncated(folder / "mended.onnx")
    with serving(folder, "--device", "cpu", "--fronts", fronts) as server, busy(server, 4, ("kept",), (1, 2)):
        (folder / "gone.onnx").unlink()
        for gain, name in enumerate(("kept", "mended", "new"), 2):
            put(folder / f"{name}.onnx", gain)
        for each in server.family()[1:]:  # As when a terminal closes.
            each.send_signal(1)
        rescan(server)
        assert {name: ask(server, name)[1] for name in states(server)} == {"kept": 2, "mended": 3, "new": 4}
        assert (server.health(), server.metric("tripod_worker_restarts_total")) == ("ok", 0)

        truncated(folder / "kept.onnx")
        rescan(server)
        assert (ask(server, "kept")[1], server.health(), states(server)["kept"]) == (2, "degraded", "ready")
        put(folder / "kept.onnx", 1)
        rescan(server)
        assert (ask(server, "kept")[1], server.health()) == (1, "ok")

        folder.rename(tmp_path / "unmounted")
        rescan(server)
        assert (loaded(server), "has gone" in server.log) == (["kept", "mended", "new"], True)


def test_watching_follows_changes_and_waits_for_a_copy_to_finish(tmp_path):
    whole, folder = put(tmp_path / "whole.onnx", 2).read_bytes(), tmp_path / "models"
    folder.mkdir()
    with serving(folder, "--device", "cpu", "--watch") as server:
        versions(folder / "pets", 1, settings=None)
        shutil.copy(tmp_path / "whole.toml", folder / "pets/tripod.toml")
        until(lambda: loaded(server) == ["pets"])
        with busy(server, 2, ("pets",), (1, 2)):
            (folder / "pets/2").mkdir()
            with (folder / "pets/2/model.onnx").open("wb", buffering=0) as file:
                file.write(whole[:100])
                time.sleep(4)
                assert (ask(server, "pets"), server.health()) == (("1", 1), "ok")
                file.write(whole[100:])
            until(lambda: ask(server, "pets") == ("2", 2))
            shutil.rmtree(folder / "pets/2")
            until(lambda: ask(server, "pets") == ("1", 1))
        assert "error" not in server.log
        shutil.rmtree(folder / "pets")
        until(lambda: not states(server))


def test_a_changed_label_file_is_followed(tmp_path):
    put(tmp_path / "a.onnx", settings='labels = "names.txt"')
    (tmp_path / "names.txt").write_text("old\n" * 12)
    with serving(tmp_path, "--device", "cpu") as server:
        (tmp_path / "names.txt").write_text("newer\n" * 12)
        rescan(server)
        assert server.classify(flat(1))["predictions"][0]["label"] == "newer"
