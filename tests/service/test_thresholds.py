"""A `min_score` for each label."""

import asyncio
import math

import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import serving
from tests.support.repository import put
from tripod.errors import UserError
from tripod.models.prepare import prepare
from tripod.models.settings import read_settings
from tripod.models.settings_file import write_settings
from tripod.models.thresholds import Thresholds

LABELS = ["Red fox, Vulpes vulpes", "badger", "Badger", "roe_deer"]
NONE = -math.inf


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, [NONE] * 4),
        (0.5, [0.5] * 4),
        ({"*": 0.5}, [0.5] * 4),
        ({"red fox": 0.8}, [0.8, NONE, NONE, NONE]),
        ({"Roe Deer": 0, "*": 0.5}, [0.5, 0.5, 0.5, 0]),
        ({"badger": 0.1, "Badger": 0.2, "0": 0.3}, [0.3, 0.1, 0.2, NONE]),
    ],
)
def test_each_label_gets_its_threshold(setting, expected):
    assert Thresholds.of(setting).for_each(LABELS) == expected


def test_a_table_is_written_on_one_line_and_read_back(tmp_path):
    table = {"St. John's wort": 0.25, "red-kite": 0.5, "*": 0.75}
    write_settings(path := tmp_path / "model.toml", {"min_score": table, "activation": "none"})
    assert (read_settings(path).min_score, len(path.read_text().splitlines())) == (table, 2)


@pytest.mark.parametrize("value", ['"high"', "nan", "{ a = 1 }"])
def test_a_threshold_must_be_a_number(tmp_path, value):
    (path := tmp_path / "model.toml").write_text(f"min_score = {{ fox = {value} }}")
    with pytest.raises(UserError, match=r"min_score = .*fox.* valid number"):
        read_settings(path)


def test_a_misspelt_label_is_refused(tmp_path):
    path = graphs.save(tmp_path, settings=f"labels = {['fox', *'bcdefghijkl']}\nmin_score = {{ foxx = 1 }}")
    with pytest.raises(UserError, match=r"'foxx', which is not one of its labels \(the nearest is 'fox'\)"):
        asyncio.run(prepare("model", str(path)))


def test_a_server_holds_each_prediction_to_its_labels_threshold(tmp_path):
    put(tmp_path / "1/model.onnx", settings=f"{graphs.PLAIN_SETTINGS}labels = {[*'abcdefghijkl']}")
    (tmp_path / "tripod.toml").write_text('min_score = { A = 80, k = 20, newer = 1, "*" = 50 }')
    with serving(tmp_path, "--device", "cpu") as server:

        def labels(grey, **query):
            return "".join(each["label"] for each in server.classify(flat(grey), **query)["predictions"])

        assert [labels(grey, top_k=2) for grey in (19, 20, 50, 80)] == ["", "k", "bc", "ab"]
        assert labels(60, classes="c,a,b") == "bc"
        assert labels(19, min_score=0) == "abcde"
        (model,) = server.get("/v1/models").json()["models"]
    assert (model["min_score"], model["min_score_by_label"]) == (50, {"a": 80, "k": 20})
    assert any("'newer'" in note for note in model["notes"])
