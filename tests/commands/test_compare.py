"""`tripod compare`: how classes are matched, what counts as chance, the gates, and the command itself."""

import json
import math

import numpy as np
import pytest
from PIL import Image

from tests.support import graphs
from tests.support.processes import tripod
from tripod.config import Settings
from tripod.errors import UserError
from tripod.evaluation.chance import interval, p_value
from tripod.evaluation.comparison import Pair, SharedClasses, compared, missed_gates
from tripod.jobs.compare import compare_models

COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}


def save_mixer(folder, weights, min_score):
    """A model that scores each label as a weighted sum of the image's mean red, green and blue."""
    nodes = [
        graphs.node("GlobalAveragePool", "x", "means"),
        graphs.node("Flatten", "means", "flat"),
        graphs.node("Gemm", "flat w", "y", transB=1),
    ]
    constants = {"w": np.array([*weights.values()], np.float32)}
    proto = graphs.graph(nodes, {"x": ["n", 3, 16, 16]}, {"y": ["n", len(weights)]}, constants)
    folder.mkdir(parents=True)
    settings = f"{graphs.PLAIN_SETTINGS}labels = {json.dumps([*weights])}\nmin_score = {min_score}\n"
    graphs.save(folder, "model", proto, settings)


@pytest.fixture
def folder(tmp_path):
    """Version 2 orders its classes otherwise, has learnt blue, and needs a brighter green."""
    save_mixer(tmp_path / "m/1", {"red": (1, 0, 0), "green": (0, 1, 0.5)}, 50)
    save_mixer(tmp_path / "m/2", {"Blue": (0, 0, 1), "Green": (0, 1, 0), "Red": (1, 0, 0)}, '{ green = 99, "*" = 50 }')
    images = {f"{name}/a.png": colour for name, colour in COLOURS.items()}
    images |= {"blue/b.png": (0, 0, 250), "green/dim.png": (0, 70, 0), "None of these/dark.png": (9, 9, 9)}
    for name, colour in images.items():
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), colour).save(path)
    return tmp_path


def test_two_versions_are_compared_as_served_and_by_label(folder):
    asked = "compare m@1 m@2 images --device cpu --json --max-drop 0 --min-agreement 0.5 --report r.html"
    done = tripod(*asked.split(), cwd=folder)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["agreement"], found["accuracy"]) == (3 / 6, [4 / 6, 5 / 6])
    assert (found["better"], found["worse"]) == (["images/blue/b.png", "images/blue/a.png"], ["images/green/dim.png"])
    assert found["changed"] == found["worse"] + found["better"] and found["p_value"] == pytest.approx(1)
    assert [(found[side]["version"], found[side]["devices"]) for side in ("old", "new")] == [
        ("1", ["cpu"]),
        ("2", ["cpu"]),
    ]
    assert (found["only_in_old"], found["only_in_new"]) == ([], ["Blue"])
    assert (folder / "r.html").read_text().count("data:image/jpeg") == 3


def test_without_labels_a_missed_agreement_fails_the_command(folder):
    asked = "compare m@1 m images/red images/blue/*.png --device cpu --min-agreement 0.9"
    done = tripod(*asked.split(), cwd=folder)
    assert done.returncode == 1 and "agreement is 0.3333, and --min-agreement is 0.9" in done.stderr
    assert "accuracy" not in done.stdout
    assert done.stdout.splitlines()[-1].split() == ["images/blue/a.png", "green", "(100)", "Blue", "(200)"]


def test_eval_judges_a_version_as_served_and_suggests_thresholds_by_label(folder):
    rows = [*[("red", (120 + n, 0, 0)) for n in range(5)], *[("green", (0, 60 + n, 0)) for n in range(5)]]
    rows += [("none of these", colour) for colour in [(100, 0, 0), (0, 40, 0), (0, 41, 0), (0, 42, 0)]]
    for number, (_, colour) in enumerate(rows):
        Image.new("RGB", (16, 16), colour).save(folder / f"{number}.png")
    (folder / "l.csv").write_text("May\nname,label\n" + "".join(f"{n}.png,{row[0]}\n" for n, row in enumerate(rows)))
    done = tripod("eval", "m@1", "l.csv", "--device", "cpu", "--json", "--report", "r.html", cwd=folder)
    found = json.loads(done.stdout)
    assert found["devices"][0]["top_1"] == 13 / 14 and found["devices"][0]["top_1_interval"] == interval(13 / 14, 14)
    assert found["mistakes"] == [{"name": "10.png", "actual": "none of these", "predicted": "red", "score": 100}]
    assert found["threshold_by_label"] == {"min_score": {"red": 120, "*": 60}, "answered": 10 / 14, "right": 1}
    assert (folder / "r.html").read_text().count("data:image/jpeg") == 1


@pytest.mark.parametrize(
    ("new", "images", "options", "cause"),
    [
        ("m@3", "images", {}, "has no version '3'; it has: 2, 1"),
        ("m@2", "images", {"min_agreement": 98}, "give a share from 0 to 1"),
        ("m@2", "images", {"max_drop": math.nan}, "give a share from 0 to 1"),
        ("m@2", "images/red", {"max_drop": 0}, "needs labelled images"),
        ("m@2", "m/1", {}, "holds no image"),
    ],
)
def test_a_comparison_that_cannot_work_says_why(folder, monkeypatch, new, images, options, cause):
    monkeypatch.chdir(folder)
    with pytest.raises(UserError, match=cause):
        compare_models(Settings(), "m@1", new, [images], **options)


def test_classes_are_matched_by_label_in_any_spelling():
    classes = SharedClasses(["tench, Tinca tinca", "red_fox", "apple, red"], ["Red fox", "apple, green", "tench"])
    assert classes.places == [[0, 1, 2], [1, 3, 0]]
    assert (classes.only_in(0), classes.only_in(1)) == (["apple, red"], ["apple, green"])
    assert classes.called("TENCH") == {0} and not classes.called("wolf")
    with pytest.raises(UserError, match="name the classes by their labels"):
        classes.called("0")


def test_labels_that_differ_only_in_case_stay_apart():
    classes = SharedClasses(["A", "a", "b"], ["a", "B", "A"])
    assert classes.places == [[0, 1, 2], [1, 2, 0]] and (classes.called("A"), classes.called("a")) == ({0}, {1})


@pytest.mark.parametrize(("better", "worse"), [(0, 0), (6, 0), (2, 9), (5, 5), (1200, 1100)])
def test_the_p_value_is_that_of_the_exact_sign_test(better, worse):
    tail = sum(math.comb(better + worse, k) for k in range(min(better, worse) + 1))
    assert p_value(better, worse) == pytest.approx(min(2 * tail / 2 ** (better + worse), 1))


def test_the_interval_is_wilsons():
    assert interval(81 / 263, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert interval(1, 20) == pytest.approx([20 / (20 + 1.96**2), 1], abs=1e-4)


@pytest.mark.parametrize(("worse", "missed"), [(1, False), (2, True)])
def test_a_drop_of_just_the_gate_passes(worse, missed):
    pairs = [Pair(name=str(n), answers=(0, int(n < worse)), scores=(1, 1), actual=frozenset({0})) for n in range(100)]
    report = compared(pairs, SharedClasses("ab", "ab"))
    assert bool(missed_gates(report, None, 0.01)) == bool(missed_gates(report, 0.99, None)) == missed
