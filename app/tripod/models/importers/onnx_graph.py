"""Finds out how to feed an ONNX graph, repairs it, and proves the repairs by running it."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tripod.models.importers import features
from tripod.models.importers import outputs as other
from tripod.models.importers.calibration import uint8_hints
from tripod.models.importers.edges import adapt
from tripod.models.importers.hints import Hints, hinted, metadata_hints, unread_metadata, without_scaling
from tripod.models.importers.shapes import Candidate, candidates, check_vector, looks_like_probabilities, sample_input
from tripod.models.metadata import MODEL_FILE, ImportOptions, ModelMetadata
from tripod_backends import ImageInput, Model, UnsupportedModel
from tripod_backends.toolkit import brief, differs, host, tolerance
from tripod_backends.toolkit.onnx_files import (
    OrtSession,
    Provider,
    create_session,
    ends,
    in_fixed_batches,
    repair,
    signature,
    specialise,
    translated,
)

Run = Callable[[np.ndarray], np.ndarray]

_PROTOBUF_LIMIT_BYTES = 1900 << 20
_QUANTISED = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"})


def import_graph(
    model: onnx.ModelProto, options: ImportOptions, hints: Hints, folder: Path, *, proven: bool = False
) -> ModelMetadata:
    """Imports an ONNX graph into `folder`, and returns its metadata.

    `proven` says that the hints come from running the model's own library, so that nothing in the graph may overrule
    them.
    """
    model, repairs = repair.modernise(model)
    edges = adapt(model, options)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    hints = [*([("graph", edges.hints)] if edges.hints else []), *metadata_hints(properties), *hints]
    metadata = _with_outputs(model, options, hints, folder, repairs + edges.repairs)
    notes = [*metadata.notes, *unread_metadata(properties)]
    return replace(metadata, own_shape=edges.own_shape, hints=hints if proven else metadata.hints, notes=notes)


def _with_outputs(
    model: onnx.ModelProto, options: ImportOptions, hints: Hints, folder: Path, repairs: list[str]
) -> ModelMetadata:
    own_labels = hinted(hints, "labels")[0]
    labels = options.label_count or (len(own_labels) if isinstance(own_labels, list) else None)
    kept = options.keep_outputs or ()
    image_name = signature.image_input(model, options.input).name
    scores = other.scores_among(model, options.output, kept, labels)
    if not (names := other.wanted_names(model, scores, kept)):
        return _import(model, image_name, scores, options, hints, folder, repairs)
    metadata = _import(copy.deepcopy(model), image_name, scores, options, hints, folder, repairs)
    try:
        with tempfile.TemporaryDirectory(dir=folder) as apart:
            joined = _with_others(model, metadata, names, options, Path(apart), repairs)
            for file in Path(apart).iterdir() if joined else ():
                file.replace(folder / file.name)
    except UnsupportedModel as error:
        if kept != other.ALL:
            raise
        return replace(metadata, repairs=[*metadata.repairs, f"the others could not be kept: {brief(error, 200)}"])
    return joined or metadata


def _with_others(
    model: onnx.ModelProto,
    metadata: ModelMetadata,
    names: list[str],
    options: ImportOptions,
    folder: Path,
    repairs: list[str],
) -> ModelMetadata | None:
    """Imports the graph again with its other outputs, or returns None if none of them is worth keeping.

    `metadata` describes the import of the scores alone.
    """
    image, named, embedding = sample_input(metadata), options.keep_outputs != other.ALL, options.embedding
    dims = signature.image_input(model, image.name).dims
    if len(dims) == 3:
        raise UnsupportedModel("its input has no batch axis, so it can give only the scores; name only that output")
    images = dims[0] or 1
    with translated("running it for its other outputs", UnsupportedModel):
        values = _session(model, folder).run(names, {image.name: _sample(image, images)})
    if not (others := other.described(dict(zip(names, values, strict=True)), images, named=named)):
        return None
    dropped = {*(value.name for value in model.graph.output)} - {metadata.output_name, *(name for name, _, _ in others)}
    other.join(model, [metadata.output_name, *(name for name, _, _ in others)])
    settled = ImportOptions(layout=image.layout, size=(image.height, image.width), embedding=embedding)
    repairs = [*repairs, *[f"dropped the outputs {', '.join(sorted(dropped))}"] * bool(dropped)]
    joined = _import(
        model, image.name, other.JOINED, settled, metadata.hints, folder, repairs, other.cast(metadata.output_name)
    )
    return replace(
        metadata,
        other_outputs=others,
        features=joined.features,
        feature_count=joined.feature_count,
        weight_bytes=joined.weight_bytes,
        activation_bytes_per_image=joined.activation_bytes_per_image,
        fixed_batch=joined.fixed_batch,
        repairs=joined.repairs,
    )


def _import(
    model: onnx.ModelProto,
    image_name: str,
    scores: str,
    options: ImportOptions,
    hints: Hints,
    folder: Path,
    done: list[str],
    head_output: str | None = None,
) -> ModelMetadata:
    """Imports the graph with one input and one output.

    Where `scores` has other outputs joined to it, `head_output` names the true scores.
    """
    repairs = done + repair.keep_only(model, image_name, scores)
    if len(signature.image_input(model, None).dims) == 3:
        repairs += repair.add_batch_axis(model)
    declared = signature.image_input(model, None)

    # The batch is tried as declared first, and only that form counts as the original.
    wired = declared.dims[0]
    repair.declare_input(model, [wired or "images", *declared.dims[1:]])
    run = _runner(model, folder)
    chosen, first = _accepted(run, list(candidates(declared, options, hints)), wired or 1)
    image, outputs = chosen.image, check_vector(first, wired or 1)
    quantised = any(node.op_type in _QUANTISED for node in model.graph.node)

    def in_batches(own: Run, size: int | None, images: int) -> np.ndarray:
        pixels = image.sample(images)
        return in_fixed_batches(lambda part: own(image.tensor(part)).reshape(len(part), outputs), pixels, size)

    count = 3 if wired != 3 else 5
    expected = in_batches(run, wired or 1, count)

    def takes_any_batch(own: Run) -> bool:
        try:
            found = in_batches(own, None, count), in_batches(own, 1, count)
        except (UnsupportedModel, ValueError):
            return False
        # A tenth of the spread between images, so that a rewrite which mixed them up cannot pass.
        spread = float(np.ptp(expected, axis=0).max()) / max(float(np.abs(expected).max()), 1e-30)
        allowed = tolerance(image.dtype, quantised=quantised)
        return not any(differs(each, expected, min(allowed, max(spread / 10, 1e-6))) for each in found)

    graph = specialise(model, image.shape(wired or 1))
    fixed_batch = None
    if wired or not takes_any_batch(run):
        del run
        freed = onnx.ModelProto()
        freed.CopyFrom(model)
        changed = repair.free_batch(freed, graph)
        try:
            proved = takes_any_batch(_runner(freed, folder))
        except UnsupportedModel:
            proved = False
        if proved:
            where = f" (Reshape: {', '.join(changed[:3])}{', ...' * (len(changed) > 3)})" if changed else ""
            repairs.append(f"freed the batch size, which was fixed at {wired or 1}{where}")
            model = freed
        else:
            fixed_batch = wired or 1
            repairs.append(f"the batch size is fixed at {fixed_batch}, so batches are split and padded")
    repair.declare_input(model, [fixed_batch or "images", *image.shape(1)[1:]])

    head = features.head_of(graph, head_output or graph.output)
    tapped = features.named(options.embedding, graph) if options.embedding else None
    if options.embedding is None:
        tapped = features.before(head, graph) if head else features.tokens_behind(graph)
    try:
        if tapped:
            with features.appended(model, tapped, outputs):
                _prove_features(_runner(model, folder), image, fixed_batch, outputs + tapped.count, quantised)
    except UnsupportedModel as error:
        if options.embedding:
            raise
        tapped = None
        repairs.append(f"it gives no embedding: {error}")
    if not tapped:
        _save(model, folder)

    notes: list[str] = []
    if image.dtype == "uint8":
        hints, notes = uint8_hints(hints, image.channels)
    # A range that the graph's own metadata gives is better than one that is worked out.
    elif (white := ends.expected_white(graph)) and hinted(hints, "range")[1] != "graph":
        hints = [("graph", {"range": (0, white)}), *without_scaling(hints)]
    origins = {key: "settings" if getattr(options, key) else "graph" for key in ("input", "output")}
    return ModelMetadata(
        input_name=image.name,
        output_name=scores,
        layout=image.layout,
        dtype=image.dtype,
        channels=image.channels,
        height=image.height,
        width=image.width,
        outputs=outputs,
        weight_bytes=sum(value.nbytes for value in graph.constants.values()),
        activation_bytes_per_image=graph.peak_activation_bytes() // (wired or 1),
        origins={**origins, **chosen.origins},
        final_activation=ends.final_activation(graph) or ("softmax" if looks_like_probabilities(expected) else None),
        quantised=quantised,
        fixed_batch=fixed_batch,
        repairs=repairs,
        hints=hints,
        notes=notes,
        features=tapped.tensor if tapped else None,
        feature_count=tapped.count if tapped else 0,
        pools_tokens=bool(tapped and not head and not options.embedding),
        headless=head is None,
    )


def _prove_features(run: Run, image: ImageInput, fixed_batch: int | None, width: int, quantised: bool) -> None:
    pixels = image.sample(fixed_batch or 2)
    found, turned = run(image.tensor(pixels)), run(image.tensor(pixels[::-1]))[::-1]
    mixed = np.isfinite(found).all() and differs(turned, found, tolerance(image.dtype, quantised=quantised))
    if found.shape != (len(pixels), width) or mixed:
        raise UnsupportedModel("those features are not each image's own; name another tensor with `embedding`")


def output_of(metadata: ModelMetadata, folder: Path, image: ImageInput, pixels: np.ndarray) -> np.ndarray:
    """Runs the imported graph on ONNX Runtime, and returns its output."""
    model = Model(
        name="its ONNX form",
        input=replace(image, name=metadata.input_name),
        outputs=metadata.all_outputs,
        onnx_path=folder / MODEL_FILE,
        fixed_batch=metadata.fixed_batch,
    )
    return OrtSession(model, threads=host.compute_threads(), max_batch=len(pixels)).run(pixels)


def _accepted(run: Run, tried: list[Candidate], images: int) -> tuple[Candidate, np.ndarray]:
    failures = []
    for candidate in tried:
        try:
            return candidate, run(_sample(candidate.image, images))
        except UnsupportedModel as error:
            failures.append(error)
    shape = list(tried[0].image.shape(images))
    raise UnsupportedModel(f"it fails on an input of shape {shape}: {failures[0]}. Set `size` if it needs another")


def _sample(image: ImageInput, images: int) -> np.ndarray:
    return image.tensor(image.sample(images))


def _save(model: onnx.ModelProto, folder: Path) -> Path:
    path = folder / MODEL_FILE
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) < _PROTOBUF_LIMIT_BYTES:
        onnx.save(model, path)
    else:
        (folder / "weights").unlink(missing_ok=True)  # onnx appends to a data file that exists.
        onnx.save(model, path, save_as_external_data=True, location="weights")
        onnx.load_external_data_for_model(model, str(folder))
    return path


def _session(model: onnx.ModelProto, folder: Path) -> Any:
    path = _save(model, folder)
    with translated("opening it", UnsupportedModel):
        return create_session(str(path), Provider(threads=host.compute_threads()))


def _runner(model: onnx.ModelProto, folder: Path) -> Run:
    session, name = _session(model, folder), model.graph.input[0].name

    def run(tensor: np.ndarray) -> np.ndarray:
        with translated("running it", UnsupportedModel):
            return np.asarray(session.run(None, {name: tensor})[0])

    return run
