"""`tripod teach` and `tripod quantize` replace their own files, and keep all that somebody else wrote."""

import tomllib

import onnx
import pytest

from tests.support import graphs
from tripod.errors import UserError
from tripod.jobs.output_files import replacing
from tripod.models.generated import check_replaceable, write_record_and_settings
from tripod.models.recipe import PRESETS
from tripod.models.settings_file import write_settings

PREPROCESSING = {"layout": "nchw", "size": (16, 16), **PRESETS["torchvision"]}
TAUGHT = {**PREPROCESSING, "embedding": "embedding", "min_score": 0.5, "labels": ["a", "b"]}
QUANTISED = {**PREPROCESSING, "activation": "softmax", "label_offset": 0}


def generate(output, values, command="teach"):
    with replacing(output) as model, replacing(output.with_suffix(".toml")) as settings:
        onnx.save(graphs.quadrants(), model)
        write_record_and_settings(output, command, values, new_model=model, new_settings=settings)
    onnx.checker.check_model(output)
    return tomllib.loads(output.with_suffix(".toml").read_text())


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("command", ["teach", "quantize"])
@pytest.mark.parametrize(
    "files",
    [
        {"birds.onnx": graphs.quadrants().SerializeToString()},
        {"birds.onnx": b"\xff no model"},
        {"birds.toml": b'labels = ["wren"]'},
        {"birds.toml": b"# Ask about the mean."},
    ],
    ids=["a model", "no model", "settings", "a comment"],
)
def test_a_file_of_somebody_elses_is_refused_and_kept(tmp_path, command, files):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name} exists, and tripod {command} did not write it"):
        generate(tmp_path / "birds.onnx", TAUGHT, command)
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == files


def test_neither_command_replaces_the_others_model(tmp_path):
    for own, other in (("teach", "quantize"), ("quantize", "teach")):
        generate(output := tmp_path / f"{own}.onnx", TAUGHT, own)
        with pytest.raises(UserError, match="did not write it"):
            check_replaceable(output, other)


def test_a_taught_model_that_was_edited_since_is_kept(tmp_path):
    generate(output := tmp_path / "birds.onnx", TAUGHT)
    model = onnx.load(output)
    model.graph.name = "edited"
    onnx.save(model, output)
    with pytest.raises(UserError, match="has been changed since"):
        check_replaceable(output, "teach")


def test_unchanged_settings_are_replaced_with_no_trace_and_no_warning(tmp_path, caplog):
    generate(output := tmp_path / "birds.onnx", {**TAUGHT, "activation": "softmax"})
    assert generate(output, {**TAUGHT, "labels": ["c"]}) == generate(tmp_path / "new.onnx", {**TAUGHT, "labels": ["c"]})
    assert "#" not in (tmp_path / "birds.toml").read_text() and not caplog.text


def test_changes_are_kept_and_those_that_no_longer_fit_become_comments(tmp_path, caplog):
    generate(output := tmp_path / "birds.onnx", TAUGHT)
    edit(settings := tmp_path / "birds.toml", "min_score = 0.5", "min-score = 0.3 # Tuned\nreduced_decode = false")
    edit(settings, '["a", "b"]', '[\n"Amsel",\n"Buchfink"]')
    assert generate(output, TAUGHT)["labels"] == ["Amsel", "Buchfink"]
    found = generate(output, {**TAUGHT, "labels": ["a", "b", "c"]})
    assert (found["labels"], found["min-score"], found["reduced_decode"]) == (["a", "b", "c"], 0.3, False)
    assert all(kept in settings.read_text() for kept in ("# Tuned", '# "Amsel"')) and "earlier labels" in caplog.text


def test_what_an_earlier_release_quantised_is_replaced_but_no_other_quantised_model(tmp_path):
    model = graphs.quadrants()
    model.producer_name = "onnx.quantize"
    onnx.save(model, output := tmp_path / "birds.onnx")
    with pytest.raises(UserError, match="did not write it"):
        check_replaceable(output, "quantize")
    write_settings(tmp_path / "birds.toml", QUANTISED)
    assert generate(output, {**QUANTISED, "size": (8, 8)}, "quantize")["size"] == [8, 8]


def test_settings_that_outlived_their_taught_model_are_no_obstacle(tmp_path):
    generate(output := tmp_path / "birds.onnx", TAUGHT)
    output.unlink()
    assert generate(output, {**TAUGHT, "labels": ["c"]})["labels"] == ["c"]
