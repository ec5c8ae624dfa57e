"""`tripod promote`, and the `default_version` that it writes."""

import shutil

import pytest

from tests.support.processes import serving, tripod
from tests.support.repository import ask, rescan, truncated, versions
from tripod.config import ModelTable, Settings
from tripod.errors import UserError
from tripod.jobs.promote import promote_version
from tripod.supervisor.catalogue import scan

CPU = Settings(device="cpu")


@pytest.mark.parametrize(
    ("setting", "policy", "eager"),
    [
        ("", None, ["10"]),
        ("default_version = 1", None, ["1"]),
        ('default-version = "02"', "", ["02"]),
        ("default_version = 1", "version_policy { all {} }", ["1", "10"]),
        ("default_version = 10", "version_policy { specific { versions: [1] } }", ["10"]),
    ],
)
def test_the_promoted_version_is_the_default(tmp_path, setting, policy, eager):
    versions(tmp_path / "pets", 1, 10, config=policy)
    shutil.copytree(tmp_path / "pets/1", tmp_path / "pets/02")
    (tmp_path / "pets/tripod.toml").write_text(setting, "utf-16")
    listed = scan(Settings(model=[str(tmp_path)])).models["pets"]
    assert (listed.eager, listed.versions[listed.default].problem) == (eager, None)
    tables = {"pets": ModelTable(default_version=10)}
    assert scan(Settings(model=[str(tmp_path)], tables=tables)).models["pets"].default == "10"


@pytest.mark.parametrize(("value", "message"), [("3", "versions in .* are 1, 2"), ('"latest"', "such as 2")])
def test_no_version_is_shipped_in_place_of_one_that_is_not_there(tmp_path, value, message):
    (versions(tmp_path, 1, 2) / "tripod.toml").write_text(f"default_version = {value}")
    for entry in scan(Settings(model=[f"pets={tmp_path}"])).models["pets"].versions.values():
        with pytest.raises(UserError, match=message):
            entry.prepare().send(None)


def test_a_version_that_is_missing_or_does_not_load_is_refused(tmp_path):
    truncated(versions(pets := tmp_path / "pets", 1) / "2/model.onnx")
    versions(pets, 3, ballast=2048)
    (pets / "4").mkdir()
    for settings, folder, version, message in [
        (CPU, pets, "7", "no version 7; choose one of 1, 2, 3"),
        (CPU, pets, "4", "holds no model file"),
        (CPU, pets, "2", "pets version 2 was not promoted, because it does not load"),
        (Settings(device="cpu", memory_limit="1MiB"), pets, "3", "does not load.*memory-limit"),
        (Settings(tables={"pets": ModelTable(default_version=3)}), pets, "1", "would overrule the promotion"),
        (CPU, tmp_path, "1", "no numbered versions"),
        (CPU, pets / "1/model.onnx", "1", "not a folder"),
    ]:
        with pytest.raises(UserError, match=message):
            promote_version(settings, folder, version)
    assert sorted(each.name for each in pets.iterdir()) == [*"1234"]


def test_a_promotion_keeps_the_file_and_beats_a_clients_roll_back(tmp_path):
    versions(pets := tmp_path / "pets", 1, 2)
    text = '# Café cameras\nlabel_offset = 0 # No background\n\n[min_score]\n"*" = 0.5 # Measured\n'
    (path := pets / "tripod.toml").write_text(text)
    path.chmod(0o664)
    with serving(tmp_path, "--device", "cpu", "--allow-model-control") as server:
        assert server.post("/v1/models/pets/load?version=1").status_code == 200
        done = tripod("promote", pets, "2", "--device", "cpu")
        assert "Version 2 is the default of pets." in done.stdout
        assert path.read_text().replace("default_version = 2\n", "") == text
        assert path.stat().st_mode & 0o777 == 0o664
        rescan(server)
        assert ask(server, "pets") == ("2", 2)
        versions(pets, 3)
        rescan(server)
        assert (ask(server, "pets"), ask(server, "pets", version=3)) == (("2", 2), ("3", 3))
        assert server.log.count("pets version 3 is served only to requests that name it") == 1
        shutil.rmtree(pets / "2")
        rescan(server)
        assert (ask(server, "pets"), server.health()) == (("2", 2), "degraded")
        assert promote_version(CPU, pets, "1")["previous"] == "2"
        rescan(server)
        assert (ask(server, "pets"), server.health()) == (("1", 1), "ok")
