"""Writes Keras and TensorFlow Lite files, and their runtimes' scores. It is a program, to keep TensorFlow apart.

Its arguments are the folder to write to, and the names of the files that it then imports into Tripod's cache.
"""

import json
import sys
import zipfile
from pathlib import Path

import flatbuffers
import keras
import numpy as np
import tensorflow as tf
import tf_keras
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from tests.support.importing import prepared

SIDE = 32
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def network(library, *first):
    library.utils.set_random_seed(0)
    layers = library.layers
    body = library.Sequential([layers.Conv2D(8, 3, activation="relu"), layers.DepthwiseConv2D(3), layers.MaxPool2D(5)])
    head = [layers.Flatten(), layers.Dense(3, "softmax", kernel_initializer=library.initializers.RandomNormal(0, 0.4))]
    return library.Sequential([library.Input((SIDE, SIDE, 3)), *first, body, *head])


def converted(model, kind=None, scaled=lambda pixels: pixels / 127.5 - 1):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if kind:
        samples = [*np.random.default_rng(1).uniform(0, 255, (8, 1, SIDE, SIDE, 3)), PIXELS[None]]
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([np.float32(scaled(each))] for each in samples)
        if kind == tf.int16:
            converter.target_spec.supported_ops = [
                tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
            ]
        converter.inference_input_type = converter.inference_output_type = kind
    return converter.convert()


def lite_scores(data, real):
    interpreter = Interpreter(model_content=data)
    interpreter.allocate_tensors()
    (given,), (wanted,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero = given["quantization"]
    limits = scale and np.iinfo(given["dtype"])
    values = np.rint(real / scale + zero).clip(limits.min, limits.max) if scale else real
    interpreter.set_tensor(given["index"], values.astype(given["dtype"])[None])
    interpreter.invoke()
    scale, zero = wanted["quantization"]
    return (interpreter.get_tensor(wanted["index"])[0].astype(float) - zero) * (scale or 1)


def metadata(mean, std, label_file, threshold):
    builder = flatbuffers.Builder()

    def table(offsets, small=None):
        builder.StartObject(8)
        for place, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(place, offset, 0)
        for place, value in (small or {}).items():
            builder.PrependInt8Slot(place, value, 0)
        return builder.EndObject()

    def one(item):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    image, scores = {}, {6: one(table({0: builder.CreateString(label_file)}, {2: 2}))}
    if mean:
        options = table({place: builder.CreateNumpyVector(np.float32(each)) for place, each in enumerate((mean, std))})
        image[4] = one(table({1: options}, {0: 1}))
    if threshold:
        builder.StartObject(1)
        builder.PrependFloat32Slot(0, threshold, 0)
        scores[4] = one(table({1: builder.EndObject()}, {0: 3}))
    image, scores = one(table(image)), one(table(scores))
    builder.Finish(table({3: one(table({2: image, 3: scores}))}), b"M001")
    return np.frombuffer(builder.Output(), np.uint8)


def write_described(path, data, mean=None, std=None, labels=("names.txt", "ant\nbee\ncat\n"), threshold=None):
    model, buffer, entry = schema.ModelT.InitFromPackedBuf(data), schema.BufferT(), schema.MetadataT()
    buffer.data = metadata(mean, std, labels[0], threshold)
    entry.name, entry.buffer = "TFLITE_METADATA", len(model.buffers)
    model.buffers.append(buffer)
    model.metadata.append(entry)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(*labels)


def main(folder):
    scores, centred = {}, np.float32(PIXELS / 127.5 - 1)
    normalise = keras.layers.Normalization(mean=[0.5, 0.4, 0.3], variance=[0.3, 0.2, 0.4])
    new = network(keras, keras.layers.Cropping2D(2), keras.layers.Rescaling(1 / 255), normalise)
    for name in ("new.keras", "new-hdf5.h5"):
        new.save(folder / name)
        scores[name] = new(np.float32(PIXELS[None]))[0]
    old = network(tf_keras)
    for name in ("teachable", "teachable-lite"):
        (folder / name).mkdir()
        (folder / name / "labels.txt").write_text("0 ant\n1 bee\n2 cat\n")
    old.save(folder / "teachable/keras_model.h5")
    (folder / "teachable-lite/model_unquant.tflite").write_bytes(plain := converted(old))
    scores |= {"teachable": old(centred[None])[0], "teachable-lite": lite_scores(plain, centred)}
    mean, std = [120, 110, 100], [60, 70, 80]
    write_described(folder / "described.tflite", plain, mean, std)
    scores["described.tflite"] = lite_scores(plain, (PIXELS - mean) / std)
    for kind in (tf.uint8, tf.int8):
        write_described(folder / f"{kind.name}.tflite", data := converted(old, kind), [127.5], [127.5])
        scores[f"{kind.name}.tflite"] = lite_scores(data, centred)
    marker = str(folder / "code ran")
    for library, name in ((keras, "lambda.keras"), (tf_keras, "lambda-hdf5.h5")):
        network(library, library.layers.Lambda(lambda x, path=marker: (open(path, "w").close(), x)[1])).save(
            folder / name
        )
    Path(marker).unlink()
    (folder / "scores.json").write_text(
        json.dumps({"pixels": PIXELS.tolist(), **{k: np.array(v).tolist() for k, v in scores.items()}})
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    for name in sys.argv[2:]:
        prepared(Path(sys.argv[1], name))
