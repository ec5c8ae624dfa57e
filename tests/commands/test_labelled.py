"""The folders and CSV files that `teach`, `eval` and `compare` read."""

import io
import os
from pathlib import Path

import pytest

from tripod.errors import UserError
from tripod.evaluation.labelled import read_examples, read_labelled, require_labels
from tripod.jobs.layout import Format, Layout
from tripod.jobs.writers import Csv
from tripod.teaching.lessons import examples_in

CLEAN = {"a.jpg": "fox", "b c.jpg": "héron, grey", "d.jpg": "none of these"}


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in CLEAN:
        Path(name).touch()

    def saved(text, encoding="utf-8", name="labels.csv"):
        Path(name).write_bytes(text.encode(encoding))
        return Path(name)

    return saved


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('name,label\na.jpg,fox\nb c.jpg,"héron, grey"\nd.jpg,none of these\n', "utf-8"),
        ('a.jpg,fox\nb c.jpg,"héron, grey"\nd.jpg,None_of_these', "utf-8-sig"),
        (
            "May, 2;;\r\n;;\r\nFile;Label;\r\na.jpg;fox;\r\nb c.jpg;héron, grey;\r\nd.jpg;NONE OF THESE;\r\n;;",
            "cp1252",
        ),
        ("sep=;\nlabel;name\nfox ;a.jpg\nhéron, grey; b c.jpg\nnone of these;d.jpg\n", "utf-8"),
        ("Photo\tSpecies\ra.jpg\tfox\rb c.jpg\théron, grey\rd.jpg\tnone of these", "utf-16"),
        (',file,name,label\n0,a.jpg,x,fox\n1,b c.jpg,y,"héron, grey"\n2,d.jpg,z,none of these', "utf-8"),
    ],
    ids=["clean", "no heading", "title", "swapped", "other heading", "pandas"],
)
def test_a_csv_is_read_as_spreadsheets_save_it(save, text, encoding):
    found = read_labelled(save(text, encoding))
    assert (found.labels, found.unlabelled) == (CLEAN, [])


def test_the_csv_of_classify_gives_each_files_best_label_and_counts_the_rest(save, caplog):
    odd, text = os.fsdecode(b"=caf\xe9\t.jpg"), io.StringIO()
    Path(odd).touch()
    writer, ranked = (
        Csv(text, Layout(format=Format.CSV)),
        [{"index": n, "label": x, "score": 0.5} for n, x in enumerate(["-1", "fox"])],
    )
    for name, predictions in ((odd, ranked), ("a.jpg", ranked[1:]), ("d.jpg", [])):
        writer.write({}, {"name": name, "device": "cpu", "fallback": False, "predictions": predictions})
    writer.write({}, {"name": "b c.jpg", "error": {"detail": "broken"}})
    found = require_labels(read_labelled(save(text.getvalue())))
    assert (found.labels, found.unlabelled) == ({odd: "-1", "a.jpg": "fox"}, ["d.jpg", "b c.jpg"])
    assert "Skipping 2 images that have no label" in caplog.text


@pytest.mark.parametrize("name", ["labels.csv", "photos/labels.csv"])
def test_a_csv_may_lie_beside_or_inside_the_folder_that_it_names(save, tmp_path, monkeypatch, name):
    Path("photos").mkdir()
    Path("photos/e.jpg").touch()
    path = save("name,label\nphotos/e.jpg,fox", name=name).resolve()
    monkeypatch.chdir("/")
    assert read_labelled(path).labels == {str(tmp_path / "photos/e.jpg"): "fox"}


def test_labels_are_matched_loosely_unless_the_model_tells_them_apart(save):
    path = save("name,label\na.jpg,a\nb c.jpg,RED_FOX\nd.jpg,none of these")
    assert [each.classes for each in read_examples(path, ["A", "a", "red fox"])] == [{1}, {2}, set()]
    with pytest.raises(UserError, match="no class 'RED_FOX'; the nearest is 'redfox'"):
        read_examples(path, ["a", "redfox"])


def test_teach_joins_spellings_of_a_label_and_says_so(save, caplog):
    rows = "".join(f"{n}.jpg,{label}\n" for n, label in enumerate(["Red fox", "red_fox", "red_fox", *"AAaa"]))
    assert examples_in(save(f"name,label\n{rows}")).classes == ["A", "a", "red_fox"]
    assert "taking the label 'Red fox' as 'red_fox'" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no labelled image"),
        ("name\na.jpg\nd.jpg", "holds no labelled image"),
        ("name,label\na.jpg,fox\nd.jpg,fox", "give at least 2 classes"),
        ("name,label\na.jpg,fox\nd.jpg,fox\ne.jpg,owl", "the class owl has 1 usable"),
        ("name,label\n" + "".join(f"{n}.jpg,{n % 2}\n" for n in range(10_001)), "the limit is 10000"),
        ('name,label\n"' + "a" * 200_000, "is not a CSV file"),
    ],
    ids=range(6),
)
def test_examples_that_cannot_teach_name_the_cause(save, text, cause):
    with pytest.raises(UserError, match=cause):
        examples_in(save(text))
