"""Label, settings and config files, however they were saved."""

import json

import pytest

from tripod import UserError
from tripod.config import load_settings
from tripod.evaluation.labelled import read_examples
from tripod.models.labels import load_labels
from tripod.models.settings import read_settings
from tripod.text import decode_text, read_text

NAMES = ["crème brûlée", "tench, Tinca tinca", "7 up"]
SAVED = {
    "clean": lambda text: text.encode(),
    "notepad": lambda text: b"\xef\xbb\xbf" + (text + "\n\n \n").replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "excel": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "no mark": lambda text: text.encode("utf-16-le"),
    "no mark, big end": lambda text: text.encode("utf-16-be"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
}
FORMS = [
    ("a.txt", "\n".join(NAMES)),
    ("a.txt", "\n".join(f"n0000000{i} {name}" for i, name in enumerate(NAMES))),
    ("a.txt", "\n".join(f"{i}: {name}" for i, name in enumerate(NAMES))),
    ("a.txt", str(dict(enumerate(NAMES)))),
    ("a.csv", "id;name\n" + "\n".join(f"{i};{name}" for i, name in enumerate(NAMES))),
    ("a.csv", "\n".join(f'"{name}"' for name in NAMES)),
    ("a.csv", "# Exported today\nid,name\n" + "\n".join(f'{i}.0,"{name}"' for i, name in enumerate(NAMES))),
    ("a.txt", "\n".join(NAMES).replace(" ", "\u00a0")),
    ("a.json", json.dumps(NAMES, ensure_ascii=False, indent=1)),
    ("a.json", json.dumps({"id2label": dict(reversed(list(enumerate(NAMES))))})),
    ("a.txt", "\n".join(f"{name} {i}" for i, name in enumerate(NAMES))),
    ("a.yaml", "stride: 1\nnames:\n" + "\n".join(f"  {i}: {name}" for i, name in enumerate(NAMES))),
    ("a.txt", f"nc: 3\nnames: {NAMES}"),
    ("a.csv", "tag_id,name,count\n" + "\n".join(f'{900 - 7 * i},"{name}",5' for i, name in enumerate(NAMES))),
    ("a.json", "// From the training run\n" + json.dumps(NAMES, indent=1)),
    ("a.txt", f"# Labels\n```json\n{json.dumps(NAMES, indent=1)}\n```"),
    ("a.json", json.dumps({name: i for i, name in enumerate(NAMES)})),
    ("a.json", json.dumps({i: ["n00000000", name] for i, name in enumerate(NAMES)})),
]


@pytest.fixture(params=SAVED)
def save(request, tmp_path):
    def write(name, text):
        (tmp_path / name).write_bytes(SAVED[request.param](text))
        return tmp_path / name

    return write


@pytest.mark.parametrize(("name", "text"), FORMS)
def test_labels(save, name, text):
    assert load_labels(str(save(name, text)), 3) == NAMES


@pytest.mark.parametrize(
    "names", [["Class 0", "Class 1"], ["Boeing 747", "Airbus 380"], [*"a#[{\"':]"], ["5 €", "a \u2013 b", "red ↖"]]
)
def test_names_that_end_in_numbers_or_are_full_of_signs_stay_as_they_are(tmp_path, names):
    (tmp_path / "a.txt").write_text("\n".join(names), encoding="utf-8")
    assert load_labels(str(tmp_path / "a.txt"), len(names)) == names


@pytest.mark.parametrize("text", ["a", "0\n1", "é", "É\nÀ\nÖ", "cat\n" * 70_000 + "café\n"], ids=range(5))
def test_very_short_and_very_long_text_is_read(save, text):
    assert read_text(save("a.txt", text)).strip() == text.strip()


@pytest.mark.parametrize("data", [b"GIF89a\nb", b"a\nb\n\x1a", b"caf\xe9\nb\n\x1a"])
def test_text_that_looks_like_binary_data_is_read(data):
    assert decode_text(data, "it", []) == data.decode("cp1252").rstrip("\x1a")


@pytest.mark.parametrize(
    ("text", "encoding", "is_noted"),
    [
        ("café\nthé", "cp1252", True),
        ("kůň\npes", "cp1250", True),
        ("\n".join(["кошка", "птица"]), "cp1251", True),
        ("cat\ndog", "cp1252", False),
        ("café\nthé", "utf-8", False),
        ("café\nthé", "utf-16", False),
    ],
)
def test_text_that_is_read_as_windows_1252_is_noted_once(tmp_path, caplog, text, encoding, is_noted):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    read_text(path), read_text(path), read_text(path, notes := [])
    assert ["Windows-1252" in note and "save it as UTF-8" in note for note in notes] == [True] * is_noted
    assert caplog.messages == notes


def test_yaml_names_stay_text(save):
    assert load_labels(str(save("a.yaml", "names: [no, 1.10, ~]")), 3) == ["no", "1.10", "~"]


@pytest.mark.parametrize(
    ("data", "mention"),
    [
        ("ねこ\nいぬ\nスクーター".encode("shift_jis"), "save it as UTF-8"),
        (b'Here they are:\n[\n"a",\n"b"\n]', "JSON among other text"),
        (b'labels = ["a", "b", "c"]', "JSON among other text"),
        (b"names:\n  0: a\n b: [", "not valid YAML"),
        (b'0,"' + b"a" * 200_000, "cannot be read as labels"),
        (b"[" * 100_000, "cannot be read as labels"),
        (b"first\0\nsecond\nthird", "zero bytes"),
    ],
    ids=range(7),
)
def test_a_label_file_that_cannot_be_read_names_the_cause(tmp_path, data, mention):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(UserError, match=mention):
        load_labels(str(tmp_path / "a.txt"), 3)


def test_imagenet_means_the_built_in_labels_beside_a_folder_of_that_name(tmp_path):
    (tmp_path / "imagenet").mkdir()
    (tmp_path / "a.toml").write_text('labels = "imagenet"')
    assert load_settings({"config": tmp_path / "a.toml"}).labels == "imagenet"


def test_a_name_that_looks_like_a_number_stays_as_it_is(save):
    labels = load_labels(str(save("a.csv", "id,name\n0.0,2.0\n1.0,1.0\n2.0,1.5")), 3)
    assert labels == ["2.0", "1.0", "1.5"]
    examples = read_examples(save("b.csv", "file,label\na.png,2.0\nb.png,0.0\nc.png,2"), labels)
    assert [each.classes for each in examples] == [{0}, {0}, {2}]


def test_model_settings(save):
    path = save("a.toml", f"labels = {NAMES}\nchannel-order = 'BGR'")
    assert read_settings(path).given() == {"labels": NAMES, "channel_order": "bgr"}


def test_flags_beat_variables_and_variables_the_file(save, monkeypatch):
    path = save(
        "a.toml", 'port = 1\nmax-batch = 2\ndevice = "cuda, cpu"\nmax_body = "1MB"\n[models."café"]\nsource = "a.toml"'
    )
    monkeypatch.setenv("TRIPOD_CONFIG", str(path))
    monkeypatch.setenv("TRIPOD_PORT", "3")
    monkeypatch.setenv("TRIPOD_MAX_BATCH", "4")
    monkeypatch.setenv("TRIPOD_SERVICE_HOST", "10.0.0.1")
    settings = load_settings({"port": "5"})
    assert (settings.port, settings.max_batch, settings.device, settings.max_body) == (5, 4, ("cuda", "cpu"), 10**6)
    assert settings.tables["café"].source == str(path)


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("devise = 'cpu'", "did you mean 'device'"),
        ("memory_limit = '150%'", "at most 100"),
        ("memory_limit = 'lots'", "512MiB"),
        ("precision = 'int4'", "fp32"),
        ("api_key = ' '", "empty"),
        ("[models.a]\ndevice = 'cpu'", "did you mean 'devices'"),
        ("models = ['a.onnx']", "model = "),
    ],
)
def test_a_bad_config_is_explained(tmp_path, text, mention):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UserError, match=mention):
        load_settings({"config": tmp_path / "a.toml"})


def test_a_long_windows_1252_list_may_have_its_only_accent_last():
    text = "cat\n" * 100_000 + "café"
    assert decode_text(text.encode("cp1252"), "labels.txt", []) == text
