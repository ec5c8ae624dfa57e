import csv
import io
import json
import os

import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import serving, tripod

LABELS = ["=cmd()", "[bold]\x1b[31mred", "a;@b", *"defghijkl"]


@pytest.fixture
def folder(tmp_path):
    graphs.save(tmp_path, settings=f"{graphs.PLAIN_SETTINGS}labels = {json.dumps(LABELS)}")
    (tmp_path / "photos/deep").mkdir(parents=True)
    for grey, name in enumerate(["-1+1.png", "café [1].PNG", "deep/c.png", "._c.png"], 1):
        (tmp_path / "photos" / name).write_bytes(flat(grey))
    (tmp_path / "photos/notes.txt").write_text("notes")
    return tmp_path


def classify(folder, *arguments, **options):
    return tripod("classify", "--model", "probe.onnx", "--device", "cpu", *arguments, cwd=folder, **options)


def test_files_folders_globs_lists_and_standard_input(folder):
    (folder / "list.txt").write_bytes('\r\n"photos\\café [1].PNG"\r\n\r\nphotos/deep/c.png \r\n'.encode("utf-16"))
    done = classify(folder, "photos", "**/c.png", "-", "--from-list", "list.txt", "--format", "jsonl", input=flat(9))
    assert done.returncode == 0
    assert [json.loads(line)["predictions"][0]["score"] for line in done.stdout.splitlines()] == [1, 2, 3, 3, 9, 2, 3]


def test_bad_files_are_reported_and_the_rest_go_on(folder):
    done = classify(folder, "missing.png", "photos/notes.txt", "photos/deep")
    assert done.returncode == 1
    assert "missing.png: cannot read" in done.stderr and "2 of 3 images failed" in done.stderr
    assert "photos/deep/c.png  (cpu)" in done.stdout and "[bold]\\x1b[31mred" in done.stdout
    assert json.loads(classify(folder, "photos/notes.txt", "--json").stdout)["code"] == "not_an_image"


def test_a_folder_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    model = graphs.save(tmp_path)
    (tmp_path / "grey.png").write_bytes(flat(1))
    monkeypatch.chdir(tmp_path)
    for _ in range(17):  # Root may read any folder, but not by a path this long.
        os.mkdir("d" * 250)
        os.chdir("d" * 250)
    os.chdir(tmp_path)
    done = tripod("classify", tmp_path, "--model", model, "--device", "cpu")
    assert "grey.png" in done.stdout and "Passing over the folder" in done.stderr
    done = tripod("quantize", model, "--images", "absent", "-o", "int8.onnx")
    assert done.returncode == 1 and "cannot read the folder absent: No such file" in done.stderr


def test_a_name_that_the_locale_cannot_write_is_escaped(folder):
    assert "caf\\xe9" in classify(folder, "photos", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_no_csv_cell_is_a_formula(folder):
    done = tripod(
        "classify",
        "--model",
        "../probe.onnx",
        "--device",
        "cpu",
        "--format",
        "csv",
        "--",
        "-1+1.png",
        cwd=folder / "photos",
    )
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [(row["name"], row["label"]) for row in rows[:3:2]] == [("'-1+1.png", "'=cmd()"), ("'-1+1.png", "a;'@b")]


def test_json_is_the_servers_body_with_or_without_a_server(folder):
    names = ["photos/notes.txt", "photos/deep/c.png"]
    with serving(folder / "probe.onnx", "--device", "cpu", "--api-key", "k") as server:
        files = [("f", (name, (folder / name).read_bytes())) for name in names]
        body = server.post("/v1/classify", files=files, headers={"X-API-Key": "k"}).json()
        remote = tripod("classify", *names, "--json", "--server", server.url, cwd=folder, env={"TRIPOD_API_KEY": "k"})
        assert "API key" in tripod("classify", *names, "--server", server.url, cwd=folder).stderr
    assert json.loads(classify(folder, *names, "--json").stdout) == json.loads(remote.stdout) == body
    assert "cannot reach" in tripod("classify", *names, "--server", server.url, cwd=folder).stderr
