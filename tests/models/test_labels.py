"""Lists of labels of every length, and the order in which they meet a model's outputs."""

import asyncio
import csv
import io
import json

import onnx
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import graphs
from tripod import UserError
from tripod.models.importers.onnx_graph import import_graph
from tripod.models.label_order import arrange
from tripod.models.labels import parse_labels, read_names
from tripod.models.metadata import ImportOptions
from tripod.models.prepare import assemble, prepare
from tripod.models.sources import Source

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
FOLDERS = sorted(map(str, range(1, 13)))
FLOWERS = {str(number): f"flower {letter}" for number, letter in enumerate("abcdefghijkl", 1)}


def table(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


FORMS = {
    "lines": ("", lambda names: "\n".join(names)),
    "one line": ("", lambda names: ",".join(names)),
    "one spaced line": (".csv", lambda names: ", ".join(names)),
    "one line of semicolons": ("", lambda names: ";".join(names)),
    "numbered lines": ("", lambda names: "\n".join(f"{i} {name}" for i, name in enumerate(names))),
    "column": (".csv", lambda names: table([name] for name in names)),
    "table": (".csv", lambda names: table([("id", "name"), *enumerate(names)])),
    "tabs": (".tsv", lambda names: table([("name", "id"), *((name, i) for i, name in enumerate(names))], "\t")),
    "pandas": (".csv", lambda names: table([("", "count", "label"), *((i, 7, name) for i, name in enumerate(names))])),
    "list": (".json", json.dumps),
    "tuple": ("", lambda names: repr(tuple(names))),
    "dict": ("", lambda names: repr(dict(enumerate(names)))),
    "class_to_idx": (".json", lambda names: json.dumps({name: i for i, name in enumerate(names)})),
    "yaml": (".yaml", lambda names: yaml.safe_dump({"names": dict(enumerate(names))}, allow_unicode=True)),
}
WORDS = st.sampled_from(["cat", "dog", "no", "null", "crème", "red fox", "7up", "T-shirt/top", "猫", "o'clock", "B2"])
NAMES = st.lists(WORDS | st.text("abcXYZé_", min_size=1, max_size=8), min_size=1, max_size=13, unique=True)


@seeded
@given(NAMES, st.booleans())
def test_a_list_of_any_length_is_read_in_every_form(names, is_count_known):
    for form, (suffix, write) in FORMS.items():
        assert parse_labels(write(names), len(names) * is_count_known, suffix) == names, form


@seeded
@given(
    st.lists(st.sampled_from([*"01,;\t\n\"'[]{}():# ", "cat", "id", "name", "10", "n01440764", "names:"]), max_size=12),
    st.integers(0, 3),
    st.sampled_from(["", ".csv", ".json", ".yaml"]),
)
def test_any_text_gives_labels_or_a_reason(pieces, classes, suffix):
    try:
        labels = parse_labels("".join(pieces), classes, suffix)
    except ValueError as error:
        assert str(error).startswith(("it ", "its ", "the entry"))
    else:
        assert all(isinstance(label, str) for label in labels)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("0,1", ["0", "1"]),
        ("1,2,3", ["1", "2", "3"]),
        ("0\n1", ["0", "1"]),
        ("[cat, dog]", ["cat", "dog"]),
        ('"tench, Tinca tinca",goldfish', ["tench, Tinca tinca", "goldfish"]),
        ("tench, Tinca tinca\ngoldfish", ["tench, Tinca tinca", "goldfish"]),
        ("n01440764,n01443537", ["tench, Tinca tinca", "goldfish, Carassius auratus"]),
        ('{"1": "0", "10": "1", "2": "2"}', ["1", "10", "2"]),
        ('{"0": 1, "1": 10, "2": 2}', ["1", "10", "2"]),
        ("folder,index\n1,0\n10,1\n2,2", ["1", "10", "2"]),
    ],
)
def test_short_and_numeric_lists(text, labels):
    assert parse_labels(text, 0) == parse_labels(text, len(labels)) == labels


def test_a_heading_alone_is_not_two_labels():
    with pytest.raises(ValueError, match="a heading and no labels"):
        parse_labels("id,name\n", 2, ".csv")


def arranged(tmp_path, text, own):
    (tmp_path / "labels.txt").write_text(text)
    return arrange(read_names(str(tmp_path / "labels.txt"), 12), [own] if own else [], notes := []), notes


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(FLOWERS),
        json.dumps(FLOWERS | {"40": "a class that was not trained"}),
        json.dumps({number.zfill(3): name for number, name in FLOWERS.items()}),
        repr({int(number): name for number, name in FLOWERS.items()}),
        table([("ClassId", "Name"), *FLOWERS.items()]),
        yaml.safe_dump({"names": FLOWERS}),
        "\n".join(f"{name}: {number}" for number, name in FLOWERS.items()),
    ],
    ids=range(7),
)
def test_names_keyed_by_folder_number_follow_the_models_own_order(tmp_path, text):
    labels, notes = arranged(tmp_path, text, FOLDERS)
    assert labels == [FLOWERS[folder] for folder in FOLDERS]
    assert ["matched by their keys" in note for note in notes] == [True]


@pytest.mark.parametrize(
    ("text", "own", "labels", "mention"),
    [
        ('{"dog": "Hund", "cat": "Katze"}', ["cat", "dog"], ["Katze", "Hund"], None),
        ("n00000002 b\nn00000001 a\nn00000003 c", ["n00000001", "n00000002"], ["a", "b"], "matched by their keys"),
        ("1 a\n2 b\n10 j", ["1", "10", "2"], ["1 a", "10 j", "2 b"], "matched by their keys"),
        ('{"0": "Katze", "1": "Hund"}', ["cat", "dog"], ["Katze", "Hund"], None),
        ('{"0": "1", "1": "0"}', ["1", "0"], ["1", "0"], None),
        ('{"id2label": {"0": "a", "1": "b"}}', ["1", "0"], ["a", "b"], "taken to be in that order"),
        ("a\nb\nj", ["1", "10", "2"], ["a", "b", "j"], "taken to be in that order"),
        ("dog\ncat", ["cat", "dog"], ["dog", "cat"], "in another order"),
        (json.dumps(FLOWERS), None, list(FLOWERS.values()), "1, 10, 11"),
    ],
    ids=range(9),
)
def test_an_order_is_taken_from_the_keys_or_noted_as_doubtful(tmp_path, text, own, labels, mention):
    found, notes = arranged(tmp_path, text, own)
    assert (found, [mention in note for note in notes]) == (labels, [True] * bool(mention))


def imported(tmp_path, classes, properties, **given):
    onnx.helper.set_model_props(proto := graphs.network(classes=classes), properties)
    metadata = import_graph(proto, ImportOptions(), [], tmp_path)
    return assemble(
        "a", Source(format="onnx", path=tmp_path / "a.onnx"), metadata, None, [{"recipe": "caffe", **given}]
    )


@pytest.mark.parametrize("text", ["cat", "cat,dog", "cat,dog,fox", "cat\ndog", "cat, dog", "1,2,3"])
def test_a_short_list_in_onnx_metadata(tmp_path, text):
    names = text.replace(",", " ").split()
    assert imported(tmp_path, len(names), {"labels": text}).labels == names


def test_two_names_for_one_output(tmp_path):
    found = imported(tmp_path, 1, {"labels": "cat,dog"})
    assert (found.labels, "a low score means 'cat'" in found.notes[0]) == (["dog"], True)
    with pytest.raises(UserError, match="one output scores one class, usually the second, 'dog'"):
        imported(tmp_path, 1, {}, labels=["cat", "dog"])


def test_folder_numbers_in_onnx_metadata_order_a_label_file_and_its_encoding_is_noted(tmp_path):
    (path := tmp_path / "names.csv").write_bytes(table((FLOWERS | {"1": "pensée"}).items()).encode("cp1252"))
    found = imported(tmp_path, 12, {"names": repr(dict(enumerate(FOLDERS)))}, labels=str(path))
    assert (found.labels[:2], "Windows-1252" in found.notes[0]) == (["pensée", "flower j"], True)


def test_a_two_line_label_file_is_served(tmp_path):
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    path = graphs.save(tmp_path, "a", graphs.network(classes=2), 'labels = "labels.txt"')
    assert asyncio.run(prepare("a", str(path))).labels == ["cat", "dog"]


def test_a_hub_models_unreadable_labels_are_named_in_a_note(tmp_path):
    graphs.save(tmp_path, "model")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"first": "cat", "second": "dog"}}))
    prepared = asyncio.run(prepare("m", str(tmp_path)))
    assert any("id2label in config.json is not used" in note for note in prepared.notes)
