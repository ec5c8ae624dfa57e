"""Label, settings and config files, however they were saved."""

import json

import pytest

from tripod import UserError
from tripod.config import load_settings
from tripod.evaluation.labelled import read_examples
from tripod.models.labels import load_labels
from tripod.models.settings import read_settings

NAMES = ["crème brûlée", "tench, Tinca tinca", "7 up"]
SAVED = {
    "clean": lambda text: text.encode(),
    "notepad": lambda text: b"\xef\xbb\xbf" + (text + "\n\n \n").replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "excel": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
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
