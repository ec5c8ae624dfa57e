"""What an export says about its input is used: a uint8 input's scale, Ultralytics' description, and Keras's types."""

import json
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.graphs import graph, node, quadrants
from tests.support.processes import ROOT
from tripod import UserError
from tripod.models.importers.hints import hinted, metadata_hints
from tripod.models.importers.keras_config import use_float32
from tripod.models.importers.onnx_graph import import_graph
from tripod.models.metadata import ImportOptions
from tripod.models.recipe import PRESETS, settle

PIXELS = np.uint8([[[[200, 100, 50], [0, 0, 0]], [[255, 255, 255], [7, 130, 251]]]])
MEAN, STD = PRESETS["torchvision"]["mean"], PRESETS["torchvision"]["std"]
NORMALISED = (PIXELS / 255 - MEAN) / STD
IMAGENET_STEPS, CAFFE_STEPS = (0.018658, 114), (1.0774, 115)

needs_tensorflow = pytest.mark.needs("tensorflow", "tf_keras", "tf2onnx", "ai_edge_litert")


def uint8_metadata(folder, scale, zero, hints=()):
    nodes = [node("DequantizeLinear", "x scale zero", "real"), node("Flatten", "real", "y")]
    constants = {"scale": np.float32(scale), "zero": np.uint8(zero)}
    proto = graph(nodes, {"x": (["n", 2, 2, 3], TensorProto.UINT8)}, {"y": ["n", 12]}, constants, 13)
    return import_graph(proto, ImportOptions(), [*hints], folder)


@pytest.mark.parametrize(
    ("steps", "settings", "real", "is_guess"),
    [
        (IMAGENET_STEPS, {"recipe": "torchvision"}, NORMALISED, False),
        (IMAGENET_STEPS, {}, NORMALISED, True),
        (CAFFE_STEPS, {}, PIXELS[..., ::-1] - np.array(PRESETS["caffe"]["mean"]), True),
        ((0.9, 0), {"range": (0, 255)}, np.minimum(PIXELS, 229.5), False),
        ((0.9 / 255, 0), {}, np.minimum(PIXELS / 255, 0.9), True),
        ((1 / 255, 0), {}, PIXELS / 255, False),
    ],
)
def test_a_uint8_input_gets_the_bytes_that_stand_for_the_real_values(tmp_path, steps, settings, real, is_guess):
    recipe = settle(metadata := uint8_metadata(tmp_path, *steps), [settings])
    given = recipe.image_input(metadata).tensor(PIXELS)
    assert given.dtype == np.uint8
    assert (given.astype(int) - steps[1]) * steps[0] == pytest.approx(real, abs=steps[0] * 0.51)
    assert ("mean" in recipe.guessed(), recipe.notes(metadata)) == (is_guess, [])


@pytest.mark.parametrize(
    ("steps", "settings", "is_noted"),
    [
        ((1 / 128, 128), {}, False),
        ((1 / 128, 128), {"range": (0, 255)}, False),
        ((1 / 128, 128), {"range": (0, 255), "mean": (127.5,), "std": (127.5,)}, False),
        ((0.0127, 33), {}, False),
        (IMAGENET_STEPS, {"range": (0, 255)}, True),
        (CAFFE_STEPS, {"range": (0, 255)}, True),
    ],
)
def test_plain_pixels_still_reach_a_uint8_input_unchanged(tmp_path, steps, settings, is_noted):
    recipe = settle(metadata := uint8_metadata(tmp_path, *steps), [settings])
    assert np.array_equal(recipe.image_input(metadata).tensor(PIXELS)[0, 1, 0], PIXELS[0, 1, 0])
    assert set(recipe.image_input(metadata).scale) == {1}
    assert ["set range, mean and std as in training" in each for each in recipe.notes(metadata)] == [True] * is_noted


def test_a_scaling_that_a_uint8_input_was_not_calibrated_for_is_named(tmp_path):
    metadata = uint8_metadata(tmp_path, *IMAGENET_STEPS)
    assert "stands for values from -2.13 to 2.63" in settle(metadata, [{"range": (0, 1)}]).notes(metadata)[0]
    with pytest.raises(UserError, match=r"stands for values from -2\.13 to 2\.63; set them to those of its training"):
        settle(metadata, [{"recipe": "caffe"}])
    assert "between -1 and 1" in uint8_metadata(tmp_path, 1 / 255, 0, [("graph", {"range": (-1, 1)})]).notes[0]


@pytest.mark.parametrize(
    ("version", "mean"), [("8.0.6", MEAN), ("8.0.52", MEAN), ("8.0.53", None), ("8.0.200", None), ("8.1.0", None)]
)
def test_ultralytics_normalised_its_images_until_march_2023(version, mean):
    assert hinted(metadata_hints({"author": "Ultralytics", "version": version}), "mean")[0] == mean


def test_onnx_metadata_that_is_not_used_is_named(tmp_path):
    proto = quadrants()
    helper.set_model_props(proto, {"image_mean": "[0.5]", "names": "{0: 'ant', 5: 'bee'}", "meaning": "none"})
    labels, scaling = import_graph(proto, ImportOptions(), [], tmp_path).notes
    assert "the names in its metadata cannot be read" in labels and "has image_mean = '[0.5]', which" in scaling


def test_keras_computes_in_float32_but_keeps_a_float16_input_and_its_names():
    def config(policy, quantised):
        layers = [{"class_name": "InputLayer", "config": {"dtype": "float16", "name": "float16"}}]
        layers.append({"config": {"dtype": {"class_name": "DTypePolicy", "config": {"name": policy}}}})
        return [*layers, {"config": {"dtype": quantised}}]

    changed = config("mixed_bfloat16", "int8_from_mixed_float16")
    assert use_float32(changed) == {"bfloat16", "float16"}
    assert changed == config("float32", "int8_from_float32")


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    subprocess.run([sys.executable, "-m", "tests.support.exports", folder], cwd=ROOT, check=True)
    return json.loads((folder / "answers.json").read_text())


@needs_tensorflow
@pytest.mark.parametrize(
    ("case", "allowed"),
    [
        # The expected scores were computed in half precision.
        *[(case, 2e-3) for case in ("mixed_float16", "mixed_bfloat16 in h5", "float16 weights")],
        *[(case, 2e-3) for case in ("mixed_float16 in Keras 2", "DenseNet's, augmented and mixed")],
        *[(f"{name}'s preprocess_input", 1e-4) for name in ("MobileNet", "ResNet")],
        *[(case, 1e-4) for case in ("grouped convolution", "channels first")],
        *[(f"Ultralytics{kind}", 1e-4) for kind in ("", " of 2024", " of early 2023", " in int16")],
        # A quantised score moves in steps of 1/256.
        *[(f"uint8 {how}", 0.008) for how in ("with settings", "with metadata", "through LiteRT")],
        ("Ultralytics in int8", 0.008),
    ],
)
def test_the_scores_are_the_librarys_own(answers, case, allowed):
    found = answers[case]
    assert "refusal" not in found, found
    assert found["scores"] == pytest.approx(found["expected"], abs=allowed)
    assert np.ptp(found["expected"]) > 4 * allowed and "mean" not in found["guessed"]
    assert found.get("fed_alike_as_onnx", True)
    if "Ultralytics" in case or "metadata" in case:
        assert (found["labels"], found["guessed"]) == (["ant", "bee", "cat"], [])


@needs_tensorflow
@pytest.mark.parametrize(
    ("case", "where", "mention"),
    [
        ("a layer of its own", "refusal", "it holds Doubled, which is no part of Keras"),
        ("an operator that ONNX lacks", "refusal", "it uses TensorFlow's Erfinv"),
        ("mixed_float16", "repairs", "computes in float32"),
        ("uint8 with none", "guessed", "mean"),
        ("uint8 through LiteRT", "notes", "through LiteRT"),
        ("uint8 with metadata", "notes", "set min_score = 0.25"),
        ("an appended file", "notes", "appended labels.txt"),
    ],
)
def test_what_is_not_used_is_named(answers, case, where, mention):
    assert mention in str(answers[case][where])
