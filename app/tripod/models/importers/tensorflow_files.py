"""Imports TensorFlow Lite and Keras files as ONNX, and proves the result against their own runtimes."""

import dataclasses
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from onnx import defs, numpy_helper

from tripod.models.importers.calibration import uint8_hints
from tripod.models.importers.hints import Hints, hinted
from tripod.models.importers.onnx_graph import import_graph, output_of
from tripod.models.importers.shapes import candidates, check_vector, looks_like_probabilities, sample_input
from tripod.models.importers.tflite_metadata import read_metadata
from tripod.models.input_span import SPAN, span_of, usual_range
from tripod.models.labels import load_labels
from tripod.models.metadata import MODEL_FILE, TFLITE_FILE, ImportOptions, ModelMetadata
from tripod.models.pruning import is_full
from tripod.models.sources import Source
from tripod_backends import UnsupportedModel
from tripod_backends.toolkit import brief, host, relative_difference, tolerance
from tripod_backends.toolkit.onnx_files import DeclaredInput

_OPSET = 17
_SAMPLES = 3
# Runtimes round 8-bit sums differently, by a step here and there.
_QUANTISED_TOLERANCE = 0.05
_TEACHABLE_MACHINE = {
    "resize": "crop",
    "crop_fraction": 1.0,
    "interpolation": "lanczos",
    "channel_order": "rgb",
    "range": (-1, 1),
}
_TO_TFLITE = "convert it with tf.lite.TFLiteConverter, and serve that"
_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": "-1", "TF_ENABLE_ONEDNN_OPTS": "0"}


def import_keras(source: Source, options: ImportOptions, folder: Path) -> ModelMetadata:
    from tripod.models.importers.keras_files import open_network

    os.environ.update(_QUIET, KERAS_BACKEND="tensorflow")
    network, repairs = open_network(source.path, folder)
    import tensorflow as tf
    import tf2onnx

    if len(network.inputs) != 1:
        raise UnsupportedModel(f"it has {len(network.inputs)} inputs; save it with the image as its only one")
    (image,) = network.inputs
    names = getattr(network, "output_names", None) or ["scores"]
    spec = tf.TensorSpec([None, *image.shape[1:]], image.dtype, "images")

    def forward(images: Any) -> dict[str, Any]:
        outputs = network(images, training=False)
        return outputs if isinstance(outputs, dict) else dict(zip(names, tf.nest.flatten(outputs), strict=True))

    # Keras wraps some convolutions in functions for XLA, which tf2onnx cannot look into. This traces them in line.
    tf.config.run_functions_eagerly(True)
    try:
        graph = tf2onnx.convert.from_function(traced := tf.function(forward), [spec], opset=_OPSET)[0]
    except Exception as error:  # Converters fail in every possible way.
        raise UnsupportedModel(f"it cannot be converted to ONNX ({brief(error, 300)}); {_TO_TFLITE}") from error
    finally:
        tf.config.run_functions_eagerly(False)
    # tf2onnx leaves an operator that it does not know as it is.
    if unknown := sorted({node.op_type for node in graph.graph.node if not defs.has(node.op_type, node.domain)}):
        raise UnsupportedModel(f"it uses TensorFlow's {', '.join(unknown)}, which ONNX lacks; {_TO_TFLITE}")
    # A layer's own tensors, such as Normalization's mean, come out as further inputs.
    inputs = {value.name for value in graph.graph.input}
    for value, placeholder in traced.get_concrete_function(spec).graph.captures:
        if placeholder.name in inputs:
            graph.graph.initializer.append(numpy_helper.from_array(value.numpy(), placeholder.name))
    metadata = import_graph(graph, options, _beside(source), folder)
    # Without those functions, TensorFlow's CPU kernels cannot run grouped or channels-first convolutions.
    own = tf.function(forward)
    _compare(metadata, folder, lambda tensor: own(tensor)[metadata.output_name].numpy(), tolerance(metadata.dtype))
    return dataclasses.replace(metadata, repairs=[*repairs, *metadata.repairs])


def import_tflite(source: Source, options: ImportOptions, folder: Path) -> ModelMetadata:
    os.environ.update(_QUIET)
    from tripod_backends.toolkit.tflite_files import LiteModel

    lite, own = LiteModel(source.path, host.compute_threads()), read_metadata(source.path)
    hints = [*([] if own.labels or hinted(own.hints, "labels")[0] else _beside(source)), *own.hints]
    scale, zero = lite.inputs[0]["quantization"]
    if lite.inputs[0]["dtype"] == np.uint8 and scale > 0:
        hints.append(("graph", {SPAN: span_of(scale, zero)}))
    names = [each["name"] for each in lite.outputs]
    # The number of labels helps to choose among several outputs, so those of a single output are known beforehand.
    known = [("graph", {"labels": labels}) for labels in own.labels.values() if len(own.labels) == 1]
    metadata = _converted(source, lite, options, [*hints, *known], folder)
    labels = own.labels.get(names.index(metadata.output_name))
    hints = [each for each in metadata.hints if each not in known] + [("graph", {"labels": labels})] * bool(labels)
    return dataclasses.replace(metadata, hints=hints, notes=[*own.notes, *metadata.notes])


def _converted(source: Source, lite: Any, options: ImportOptions, hints: Hints, folder: Path) -> ModelMetadata:
    is_quantised = any(each["dtype"] in (np.int8, np.uint8, np.int16) for each in (*lite.inputs, *lite.outputs))
    try:
        import tf2onnx

        metadata = import_graph(tf2onnx.convert.from_tflite(str(source.path), opset=_OPSET)[0], options, hints, folder)
        place = [each["name"] for each in lite.outputs].index(metadata.output_name)
        allowed = _QUANTISED_TOLERANCE if is_quantised or metadata.quantised else tolerance(metadata.dtype)
        _compare(metadata, folder, lambda tensor: lite.run(tensor, place), allowed)
    except Exception as error:  # Converters fail in every possible way, and LiteRT can still run the model.
        if is_full(error):
            raise
        (folder / MODEL_FILE).unlink(missing_ok=True)
        shutil.copyfile(source.path, folder / TFLITE_FILE)
        metadata = _as_it_is(lite, options, hints, brief(error, 300))
        return dataclasses.replace(metadata, quantised=is_quantised, weight_bytes=source.path.stat().st_size)
    return metadata


def _as_it_is(lite: Any, options: ImportOptions, hints: Hints, reason: str) -> ModelMetadata:
    given, wanted = lite.inputs[0], lite.outputs[0]
    if (len(lite.inputs), len(lite.outputs), len(given["shape"])) != (1, 1, 4):
        raise UnsupportedModel(f"{reason}. Without converting it, it needs one batch of images in and one output")
    dtype = "uint8" if given["dtype"] == np.uint8 else "float32"
    declared = DeclaredInput(name=given["name"], dims=tuple(map(int, given["shape"])), dtype=dtype)
    chosen, images = next(candidates(declared, options, hints)), int(given["shape"][0])
    image, (scale, zero) = chosen.image, given["quantization"]
    scores = lite.run(image.tensor(image.sample(images)))
    outputs = check_vector(scores, images)
    notes: list[str] = []
    if dtype == "uint8":
        hints, notes = uint8_hints(hints, image.channels)
    elif given["dtype"] == np.int8 and (span := usual_range((scale or 1) * (-128 - zero), (scale or 1) * (127 - zero))):
        hints = [("graph", {"range": span}), *hints]
    # Quantised probabilities do not add up to 1, so the last operator says more.
    ending = {"SOFTMAX": "softmax", "LOGISTIC": "sigmoid"}.get(lite.last_operator())
    return ModelMetadata(
        input_name=image.name,
        output_name=wanted["name"],
        layout=image.layout,
        dtype=dtype,
        channels=image.channels,
        height=image.height,
        width=image.width,
        outputs=outputs,
        weight_bytes=0,
        activation_bytes_per_image=0,  # It takes one batch of its own size at a time.
        origins={"input": "graph", "output": "graph", **chosen.origins},
        final_activation=ending or ("softmax" if looks_like_probabilities(scores.reshape(images, -1)) else None),
        fixed_batch=images,
        no_onnx=reason,
        tflite=True,
        hints=hints,
        notes=notes,
    )


def _beside(source: Source) -> Hints:
    """Returns the hints from the label file beside a model.

    Numbered lines mark a Teachable Machine export, and all of those share one preprocessing.
    """
    if not (path := source.label_file):
        return []
    is_teachable = path.read_bytes().lstrip(b"\xef\xbb\xbf").startswith(b"0 ")
    recipe = [("Teachable Machine", _TEACHABLE_MACHINE)] if is_teachable else []
    return [*recipe, (path.name, {"labels": load_labels(str(path), 0)})]


def _compare(metadata: ModelMetadata, folder: Path, run: Callable[[np.ndarray], np.ndarray], allowed: float) -> None:
    image = sample_input(metadata)
    pixels = image.sample(_SAMPLES)
    shape = [-1, *(metadata.own_shape or image.shape(1)[1:])]
    expected = np.concatenate([run(image.tensor(each[None]).reshape(shape)).reshape(1, -1) for each in pixels])
    found = output_of(metadata, folder, image, pixels)[:, : metadata.outputs]
    if (difference := relative_difference(found, expected)) > allowed:
        raise UnsupportedModel(f"its conversion to ONNX gives scores that differ from its own by {difference:.2g}")
