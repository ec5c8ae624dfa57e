"""`tripod classify` on a whole archive: files of results, resuming, sorting, and a busy server."""

import csv
import errno
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import COMMAND, serving, tripod, until
from tests.support.repository import versions
from tripod.errors import UserError
from tripod.images.files import images_in
from tripod.jobs import sorting
from tripod.jobs.inputs import Inputs
from tripod.jobs.layout import Format, Layout
from tripod.jobs.origin import Origin
from tripod.jobs.resume import progress_in
from tripod.jobs.shards import WHOLE
from tripod.jobs.sorting import Sorter, folder_name
from tripod.models.cache import digest

MODEL = "--model", "probe.onnx", "--device", "cpu"


@pytest.fixture
def folder(tmp_path):
    graphs.save(tmp_path, settings=f"{graphs.PLAIN_SETTINGS}min_score = 2\nlabels = {['../../out', *'bcdefghijkl']}")
    for grey, name in enumerate(["a.png", "b.png", "deep/b.png", '=c,"\n.png'], 1):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(flat(grey))
    return tmp_path


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_a_file_cut_at_any_byte_is_resumed_whole(folder, ending):
    (folder / "photos/bad.png").write_bytes(b"bad")
    asked, path = ("classify", "photos", *MODEL, "--region", "0,0,8,8", "--region", "8,8,8,8"), folder / f"r.{ending}"
    assert tripod(*asked, "-o", path, cwd=folder).returncode == 1
    whole, names = path.read_bytes(), [os.path.relpath(each, folder) for each in images_in(folder / "photos")]
    starts, inputs, layout = {}, Inputs(names, WHOLE, is_unique=True), Layout(Format(ending), ("region",))
    for size in range(len(whole) + 1):
        path.unlink()  # ext4 would write a file that is overwritten to the disk at once.
        path.write_bytes(whole[:size])
        progress = progress_in(path, inputs, layout)
        assert [*progress.done] == [*map(layout.written, names[: len(progress.done)])] and progress.end <= size
        assert starts.setdefault(len(progress.done), progress.end) == progress.end or not progress.done
    assert len(starts) == len(names)
    path.write_bytes(whole[: 2 * len(whole) // 3])
    assert "add --resume" in tripod(*asked, "-o", path, cwd=folder).stderr
    assert "1 of 5 images failed" in tripod(*asked, "-o", path, "--resume", cwd=folder).stderr
    assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("text", "ending"), [("my,own,table\n", "csv"), ("notes", "jsonl"), ('{"name": "z"}\n', "jsonl")]
)
def test_another_file_is_never_cut(tmp_path, text, ending):
    (tmp_path / "mine").write_text(text)
    with pytest.raises(UserError, match="was not written by this command"):
        progress_in(tmp_path / "mine", Inputs(["a"], WHOLE, is_unique=True), Layout(Format(ending)))


def test_a_killed_run_ends_with_each_image_once_and_sorted(folder):
    for number in range(1500):
        (folder / f"photos/{number}.png").write_bytes(flat(9) + b"%d" % number)
    asked = "classify", "photos", *MODEL, "--top-k", "1", "-o", "r.csv", "--resume", "--sort-into", "photos/sorted"
    with subprocess.Popen([*COMMAND, *asked], cwd=folder) as process:
        until(lambda: (folder / "r.csv").exists() and (folder / "r.csv").stat().st_size > 500)
        process.send_signal(signal.SIGSTOP)
        second = tripod(*asked, cwd=folder)
        process.kill()
    assert "another run is writing r.csv" in second.stderr
    assert tripod(*asked, cwd=folder).returncode == 0 and not (folder / "r.csv.lock").exists()
    rows = list(csv.DictReader((folder / "r.csv").read_text().splitlines()))
    assert len(rows) == len({row["name"] for row in rows}) == 1504
    sorted_files = {each.name: sorted(os.listdir(each)) for each in (folder / "photos/sorted").iterdir()}
    assert sorted_files.pop("none of these") == ["a.png"]
    (placed,) = sorted_files.values()
    assert len(placed) == 1503 and {"b.png", "b-2.png"} < set(placed) and (folder / "photos/b.png").exists()


@pytest.mark.parametrize("label", ["..", ".", "", "../x", "/etc", "a\\b", "NUL", "é" * 300, "a\0b", " "])
def test_no_label_leaves_the_folder(tmp_path, label):
    (tmp_path / "a.png").write_bytes(b"a")
    Sorter(tmp_path / "sorted").place(tmp_path / "a.png", label)
    assert [*(tmp_path / "sorted").glob("*/*")] == [tmp_path / "sorted" / folder_name(label) / "a.png"]


def test_sorting_copies_across_disks_and_follows_no_link_out(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EXDEV, "another disk")

    monkeypatch.setattr(os, "link", link)
    (tmp_path / "a.png").write_bytes(b"a")
    sorter = Sorter(tmp_path / "sorted")
    for _ in range(2):
        sorter.place(tmp_path / "a.png", "cat")
    assert sorter.counts == {"copied": 1, "there already": 1} and os.listdir(tmp_path / "sorted/cat") == ["a.png"]
    (tmp_path / "sorted/dog").symlink_to(tmp_path)
    with pytest.raises(UserError, match="leads out"):
        sorter.place(tmp_path / "a.png", "dog")


@pytest.mark.parametrize("has_links", [True, False])
def test_two_runs_that_copy_at_once_keep_every_image_whole(tmp_path, monkeypatch, has_links):
    link, copy, waiting = os.link, shutil.copy2, [tmp_path / "b/x.png", tmp_path / "c/y.png", tmp_path / "a/x.png"]

    def across_disks(file, target):
        if not has_links or file.parent != target.parent:
            raise OSError(errno.EXDEV, "another disk")
        link(file, target)

    def interrupted(image, partial):
        copy(image, partial)
        if waiting:
            Sorter(tmp_path / "sorted").place(waiting.pop(0), "cat")

    for image in waiting:
        image.parent.mkdir()
        image.write_text(image.parent.name)
    monkeypatch.setattr(os, "link", across_disks)
    monkeypatch.setattr(shutil, "copy2", interrupted)
    Sorter(tmp_path / "sorted").place(tmp_path / "a/x.png", "cat")
    found = {each.name: each.read_text() for each in (tmp_path / "sorted/cat").iterdir()}
    assert found == {"x.png": "a", "x-2.png": "b", "y.png": "c"}


def test_images_of_one_name_are_each_read_a_few_times_and_not_once_for_every_other(tmp_path, monkeypatch):
    reads, images = [], [tmp_path / f"{number}/frame.png" for number in range(200)]
    monkeypatch.setattr(sorting, "digest", lambda path: reads.append(path) or digest(path))
    for image in images:
        image.parent.mkdir()
        image.write_text(image.parent.name.zfill(4))
    for how in ("linked", "there already"):
        sorter = Sorter(tmp_path / "sorted")
        for image in images:
            sorter.place(image, "cat")
        assert sorter.counts == {how: 200}
    assert len({each.read_text() for each in (tmp_path / "sorted/cat").iterdir()}) == 200
    assert 200 <= len(reads) <= 6 * 200


def test_an_image_that_an_earlier_run_put_under_another_label_is_named(tmp_path, caplog):
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_text(name)
    first = Sorter(tmp_path / "sorted")
    first.place(tmp_path / "a.png", "cat")
    first.place(tmp_path / "b.png", "cat", "dog")
    again = Sorter(tmp_path / "sorted")
    again.place(tmp_path / "b.png", "dog", "cat")
    assert not caplog.text
    again.place(tmp_path / "a.png", "dog")
    assert again.in_other_folders == 1 and "belongs in dog" in caplog.text and "cat/a.png" in caplog.text
    assert (tmp_path / "sorted/cat/a.png").exists()


def test_resuming_never_mixes_the_rows_of_two_models(folder):
    versions(folder / "pets", 1)
    asked, path = (
        ("classify", "photos", "--model", "pets", "--device", "cpu", "-o", "r.csv", "--resume"),
        folder / "r.csv",
    )
    assert tripod(*asked, cwd=folder).returncode == 0
    path.write_bytes(half := path.read_bytes()[:-200])
    assert {(row["model"], row["version"]) for row in [*csv.DictReader(half.decode().splitlines())][:-1]} == {
        ("pets", "1")
    }
    versions(folder / "pets", 2)
    assert "from pets version 1, and the model is now pets version 2" in tripod(*asked, cwd=folder).stderr
    assert path.read_bytes() == half
    with serving(folder / "pets", "--device", "cpu") as server:
        assert tripod("classify", "photos", "--server", server.url, *asked[-3:], cwd=folder).returncode == 0
    rows = [*csv.DictReader(path.read_text().splitlines())]
    assert (
        len(rows) == 20 and {row["version"] for row in rows} == {"1"} and max(float(row["score"]) for row in rows) == 4
    )


@pytest.mark.parametrize(
    ("now", "cause"),
    [
        (("pets", "1", "a"), None),
        (("renamed", "1", "a"), None),
        (("pets", "1", ""), None),
        (("pets", "1", "b"), "have changed"),
        (("pets", "2", ""), "now pets version 2"),
        (("birds", "1", "b"), "now birds version 1"),
    ],
)
def test_a_model_is_known_by_its_fingerprint_or_else_by_its_name_and_version(now, cause):
    found = Origin(*now).difference_from(Origin("pets", "1", "a"))
    assert cause in found if cause else found is None


@pytest.mark.parametrize(
    ("ending", "released"),
    [
        (
            "csv",
            "name,rank,index,label,score,device,fallback,error\nphotos/a.png,,,,,cpu,false,\nphotos/b.png,,,,,cpu,false,\n",
        ),
        ("jsonl", "".join(f'{{"name": "photos/{name}.png", "device": "cpu", "predictions": []}}\n' for name in "ab")),
    ],
    ids=["csv", "jsonl"],
)
def test_a_file_of_an_earlier_release_is_resumed_with_a_warning(folder, ending, released):
    (path := folder / f"r.{ending}").write_text(released)
    done = tripod("classify", "photos", *MODEL, "--top-k", 1, "-o", path, "--resume", cwd=folder)
    assert done.returncode == 0 and "does not say which model" in done.stderr
    lines = path.read_text().splitlines()
    assert lines[0] == released.splitlines()[0] and len(lines) == 4 + (ending == "csv")
    assert {*map(len, csv.reader(lines))} == {8} if ending == "csv" else json.loads(lines[-1])["model"] == "probe"


def test_a_walk_follows_links_reads_bare_names_and_names_the_rest(folder):
    (folder / "elsewhere").mkdir()
    for name in ("elsewhere/e.png", "photos/bare", os.fsdecode(b"photos/caf\xe9.png")):
        (folder / name).write_bytes(flat(5))
    (folder / "photos/README").write_text("words")
    for name, target in {"linked": "../elsewhere", "up": "..", "deep/loop": ".."}.items():
        (folder / "photos" / name).symlink_to(target)
    done = tripod("classify", "photos", *MODEL, "--format", "jsonl", cwd=folder)
    names = [json.loads(line)["name"] for line in done.stdout.splitlines()]
    assert len(names) == 7 and {"photos/bare", "photos/linked/e.png"} < set(names)
    assert all((folder / name).exists() for name in names)
    assert "1 hidden or other files that are no images: photos/README" in done.stderr and "caf\\xe9" in done.stderr


def test_two_runs_wait_out_a_full_server(folder):
    for number in range(12):
        (folder / f"photos/large{number}.png").write_bytes(flat(9) + bytes(6 << 20))
    with serving(folder / "probe.onnx", "--device", "cpu", "--max-queue-bytes", "16MiB") as server:
        asked = "classify", "photos", "--server", server.url, "--classes", "b,c", "--format", "jsonl"
        with ThreadPoolExecutor() as pool:
            runs = [*pool.map(lambda _: tripod(*asked, cwd=folder), range(2))]
        assert server.metric('tripod_errors_total{code="queue_full"') > 0
    for done in runs:
        assert done.returncode == 0 and len(lines := done.stdout.splitlines()) == 16
        assert [each["label"] for each in json.loads(lines[-1])["predictions"]] == ["b", "c"]
