"""Saves models as their libraries' guides do, imports each, and writes Tripod's answers beside the libraries' own.

It is a program, so that TensorFlow is imported once and stays out of the tests' process.
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.support.keras_files import PIXELS, SIDE, converted, lite_scores, write_described
from tripod import UserError
from tripod.models.importers.entry import Importer
from tripod.models.metadata import MODEL_FILE, ImportOptions
from tripod.models.prepare import assemble
from tripod.models.sources import Source, locate
from tripod_backends.engines.litert import LiteSession
from tripod_backends.engines.ort import OrtSession

MEAN, STD = np.array([0.55, 0.4, 0.25]), np.array([0.18, 0.26, 0.3])
OWN_SCALING = {"range": (0, 1), "mean": tuple(MEAN), "std": tuple(STD)}
ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "imgsz": [SIDE, SIDE], "version": "8.3.160"}
ULTRALYTICS["names"] = {0: "ant", 1: "bee", 2: "cat"}


def own(pixels):
    return (pixels / 255 - MEAN) / STD


def imagenet(pixels):
    return (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


def network(library, first=lambda x: x, gain=1.0, policy="float32", **convolution):
    library.utils.set_random_seed(0)
    library.mixed_precision.set_global_policy(policy)
    layers, normal = library.layers, library.initializers.RandomNormal
    image = library.Input((SIDE, SIDE, 3))
    x = layers.Conv2D(6, 3, activation="relu", kernel_initializer=normal(0, 0.3 * gain, 1), **convolution)(first(image))
    x = library.Sequential([layers.BatchNormalization(), layers.GlobalAveragePooling2D()])(x)
    x = layers.Dense(3, kernel_initializer=normal(0, 0.6, 2))(x)
    model = library.Model(image, layers.Activation("softmax", dtype="float32")(x))
    library.mixed_precision.set_global_policy("float32")
    return model


def channels_first():
    layers, image = keras.layers, keras.Input((SIDE, SIDE, 3))
    x = layers.Permute((3, 1, 2))(layers.Rescaling(1 / 255)(image))
    x = layers.Conv2D(3, 3, data_format="channels_first")(x)
    return keras.Model(image, layers.Softmax()(layers.GlobalAveragePooling2D("channels_first")(x)))


def answer(path, expected, **settings):
    """`expected` are the library's own scores."""
    source = locate(str(path))
    with tempfile.TemporaryDirectory() as folder:
        try:
            metadata = Importer().run(source, ImportOptions(), Path(folder))
            prepared = assemble("model", source, metadata, Path(folder, MODEL_FILE), [settings])
        except UserError as error:
            return {"refusal": str(error)}
        session = (LiteSession if metadata.tflite else OrtSession)(prepared.model, threads=1, max_batch=1)
        found = {"scores": session.run(PIXELS[None])[0, : metadata.outputs].tolist(), "labels": prepared.labels}
        if not metadata.tflite and metadata.dtype == "uint8":  # As a model that is taught from this one is read.
            again = Importer().run(Source(format="onnx", path=prepared.model.onnx_path), ImportOptions(), Path(folder))
            written = [prepared.recipe.preprocessing()]
            found["fed_alike_as_onnx"] = assemble("", source, again, None, written).model.input == prepared.model.input
    found |= {"expected": np.float64(expected).tolist(), "guessed": prepared.recipe.guessed()}
    return found | {"notes": prepared.notes, "repairs": metadata.repairs}


def keras_answers(folder):
    def saved(model, name):
        model.save(folder / name)
        return answer(folder / name, tf.function(model)(np.float32(PIXELS[None]), training=False)[0])

    def rescaled(library, **options):
        return network(library, lambda x: library.layers.Rescaling(1 / 255)(x), **options)

    class Doubled(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    applications = keras.applications
    yield "mixed_float16", saved(rescaled(keras, policy="mixed_float16"), "a.keras")
    yield "mixed_bfloat16 in h5", saved(rescaled(keras, policy="mixed_bfloat16"), "b.h5")
    yield "float16 weights", saved(rescaled(keras, policy="float16"), "c.keras")
    yield "mixed_float16 in Keras 2", saved(rescaled(tf_keras, policy="mixed_float16"), "d.h5")
    yield "grouped convolution", saved(rescaled(keras, groups=3), "e.keras")
    yield "MobileNet's preprocess_input", saved(network(keras, applications.mobilenet_v2.preprocess_input), "f.h5")
    yield "ResNet's preprocess_input", saved(network(keras, applications.resnet50.preprocess_input, 0.01), "g.h5")
    augment = keras.Sequential([keras.layers.RandomFlip("horizontal"), keras.layers.RandomRotation(0.2)])
    densenet = network(keras, lambda x: applications.densenet.preprocess_input(augment(x)), policy="mixed_float16")
    yield "DenseNet's, augmented and mixed", saved(densenet, "h.h5")
    yield "channels first", saved(channels_first(), "k.keras")
    yield "a layer of its own", saved(network(keras, Doubled()), "i.h5")
    yield "an operator that ONNX lacks", saved(network(keras, lambda x: keras.ops.erfinv(x / 256)), "j.keras")


def tflite_answers(folder):
    def saved(name, data, appended=None):
        (path := folder / f"{name}.tflite").write_bytes(data)
        for each in (appended or {}).items():
            with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(*each)
        return path

    model = network(tf_keras)
    path = saved("a", data := converted(model, tf.uint8, own))
    expected = lite_scores(data, own(PIXELS))
    yield "uint8 with settings", answer(path, expected, **OWN_SCALING)
    yield "uint8 with none", answer(path, expected)
    with mock.patch("tf2onnx.convert.from_tflite", side_effect=ValueError("the converter fails")):
        yield "uint8 through LiteRT", answer(path, expected, **OWN_SCALING)
    write_described(path, data, [*MEAN * 255], [*STD * 255], threshold=0.25)
    yield "uint8 with metadata", answer(path, expected)

    plain, described = converted(model), {"metadata.json": json.dumps(ULTRALYTICS)}
    expected = lite_scores(plain, PIXELS / 255)
    yield "Ultralytics", answer(saved("b", plain, described), expected)
    write_described(path, plain, labels=("temp_meta.txt", str(ULTRALYTICS)))
    yield "Ultralytics of 2024", answer(path, expected)
    write_described(path, plain, labels=("temp_meta.txt", str(ULTRALYTICS | {"version": "8.0.50"})))
    yield "Ultralytics of early 2023", answer(path, lite_scores(plain, imagenet(PIXELS)))
    for kind in (tf.int8, tf.int16):
        data = converted(model, kind, lambda pixels: pixels / 255)
        yield f"Ultralytics in {kind.name}", answer(saved("c", data, described), lite_scores(data, PIXELS / 255))
    yield "an appended file", answer(saved("d", plain, {"labels.txt": "ant\nbee\ncat"}), expected, range=(0, 1))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "answers.json").write_text(json.dumps(dict([*keras_answers(folder), *tflite_answers(folder)])))
