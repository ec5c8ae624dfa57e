"""Imports a torch model, and exports it once so that it also runs on OpenCL and ONNX Runtime."""

import dataclasses
import json
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import torch

from tripod.models.external import read_onnx
from tripod.models.importers import checkpoint_hints, processors
from tripod.models.importers.hints import Hints, metadata_hints, unread_metadata
from tripod.models.importers.onnx_graph import import_graph, output_of
from tripod.models.importers.shapes import Candidate, candidates, check_vector, looks_like_probabilities
from tripod.models.importers.torch_outputs import selected, wanted_outputs
from tripod.models.metadata import MODEL_FILE, ImportOptions, ModelMetadata
from tripod.models.pruning import is_full
from tripod.models.sources import Source
from tripod_backends import ImageInput, TorchSource, UnsupportedModel
from tripod_backends.toolkit import brief, differs, host, relative_difference, tolerance
from tripod_backends.toolkit.onnx_files import DeclaredInput, in_fixed_batches
from tripod_backends.toolkit.torch_files import (
    Backbone,
    Classifier,
    ImageTower,
    open_checkpoint,
    open_module,
    pooled,
    translated,
)

_INPUT = "images"
_TRAINING = "it was probably saved in training mode; call model.eval() before tracing or exporting it"


def import_torch(source: Source, options: ImportOptions, hints: Hints, folder: Path) -> ModelMetadata:
    if options.input:
        raise UnsupportedModel("the `input` setting is for ONNX files; remove it")
    wanted = wanted_outputs(options.output, options.keep_outputs or ())
    torch.set_num_threads(host.compute_threads())
    notes: list[str] = []
    checkpoint = None
    with translated("opening it (if another version of torch saved it, export it to ONNX there)", UnsupportedModel):
        if source.format == "state_dict":
            checkpoint = open_checkpoint(source.path, options.architecture or "")
            module, notes = checkpoint.module.eval().float(), checkpoint.notes
            hints = checkpoint_hints.recipe_hints(checkpoint, options.architecture or "")
        else:
            own = TorchSource(format=cast(Any, source.format), path=source.path)
            module = open_module(own, torch.device("cpu"), notes)
    hints, unmatched = _script_hints(source, notes) or hints, None
    if source.format == "timm":
        hints, unmatched = processors.proven(
            hints, processors.timm_transform(module), source.hub_file("config.json")["architecture"]
        )
    if is_backbone := isinstance(module, Backbone | ImageTower):
        activation = {"activation": "softmax" if isinstance(module, ImageTower) else "none"}
        hints = [(origin, {k: v for k, v in values.items() if k != "labels"}) for origin, values in hints]
        hints.append(("hub file", activation))
    declared = _declared(module)
    declared = dataclasses.replace(declared, dtype=options.input_dtype or declared.dtype)
    classifier = Classifier(selection := selected(module, wanted))

    def run(image: ImageInput, pixels: np.ndarray) -> np.ndarray:
        with translated("running it", UnsupportedModel), torch.no_grad():
            output = classifier(torch.from_numpy(image.tensor(pixels)))
        return np.array((output.float() if output.is_floating_point() else output).numpy())

    chosen, images, outputs = _accepted(run, list(candidates(declared, options, hints)), declared.dims[0])
    if checkpoint:
        hints = [*hints, *checkpoint_hints.label_hints(checkpoint.classes, outputs, notes)]
    image = chosen.image
    pixels = image.sample(3)

    def scores(size: int | None) -> np.ndarray:
        return in_fixed_batches(lambda part: run(image, part).reshape(len(part), outputs), pixels, size)

    expected, allowed = scores(images), tolerance(image.dtype)
    if np.isfinite(expected).all() and differs(scores(images), expected, allowed):
        raise UnsupportedModel(f"it gives different answers for the same image; {_TRAINING}")
    try:
        together, _ = scores(None), scores(1)
    except (UnsupportedModel, ValueError):
        fixed_batch: int | None = images
    else:
        fixed_batch = None
        if np.isfinite(expected).all() and differs(together, expected, allowed):
            raise UnsupportedModel(f"its answer for an image depends on the others in the batch; {_TRAINING}")

    scores_name, *others = wanted
    settled = ImportOptions(
        layout=image.layout,
        size=(image.height, image.width),
        output=scores_name,
        keep_outputs=tuple(others),
        embedding=options.embedding,
    )
    example = torch.from_numpy(image.tensor(image.sample(fixed_batch or 2)))
    try:
        graph = _export(selection, example, [*wanted], free=fixed_batch is None)
        metadata = import_graph(graph, settled, hints, folder, proven=source.format in ("timm", "transformers"))
        found = output_of(metadata, folder, image, pixels)
        if (difference := relative_difference(found[:, :outputs], expected)) > allowed:
            raise UnsupportedModel(f"the exported graph's scores differ from torch's by {difference:.2g}")
        if metadata.feature_count and not fixed_batch:
            layer = _layer_that_reads(module, lambda: run(image, pixels), found[:, -metadata.feature_count :], allowed)
            metadata = dataclasses.replace(metadata, feature_layer=layer)
    except Exception as error:  # Exporters fail in every possible way, and torch can still run the model.
        if is_full(error):
            raise
        if options.embedding:
            raise UnsupportedModel(f"`embedding` names a tensor of its ONNX form, and {brief(error, 300)}") from error
        if later := [name for name, position in wanted.items() if position]:
            raise UnsupportedModel(
                f"it can give {', '.join(later)} only as ONNX, and its export failed ({brief(error, 300)}); "
                "list only its first output in config.pbtxt"
            ) from error
        (folder / MODEL_FILE).unlink(missing_ok=True)
        metadata = ModelMetadata(
            input_name=_INPUT,
            output_name="scores",
            layout=image.layout,
            dtype=image.dtype,
            channels=image.channels,
            height=image.height,
            width=image.width,
            outputs=outputs,
            weight_bytes=sum(tensor.nbytes for tensor in module.state_dict().values()),
            activation_bytes_per_image=64 * example[0].nbytes,  # About what a ResNet-50 needs.
            origins={},
            final_activation="softmax" if looks_like_probabilities(expected) else None,
            no_onnx=brief(error.__cause__ or error, 300),
            hints=hints,
        )
    origins = {"input": "graph", "output": "graph", **chosen.origins}
    return dataclasses.replace(
        metadata,
        origins=origins,
        unmatched=unmatched,
        notes=[*metadata.notes, *notes],
        torch_fixed_batch=fixed_batch,
        headless=metadata.headless or is_backbone,
        word_logits=[module.scale, module.bias] if isinstance(module, ImageTower) else None,
    )


def _accepted(
    run: Callable[[ImageInput, np.ndarray], np.ndarray], tried: list[Candidate], wired: int | None
) -> tuple[Candidate, int, int]:
    """Returns the first input that the module runs on, the batch size of that run, and the number of scores."""
    failures = []
    # Tracing wires in whatever batch size the example had, and TorchScript does not record it.
    for images in [wired] if wired else [1, 2, 4, 8, 16, 32]:
        for candidate in tried if images in (1, wired) else tried[:1]:
            try:
                output = run(candidate.image, candidate.image.sample(images))
            except UnsupportedModel as error:
                failures.append(error)
            else:
                return candidate, images, check_vector(output, images)
    shape = list(tried[0].image.shape(wired or 1))
    raise UnsupportedModel(
        f"it fails on an input of shape {shape}: {failures[0]}. Set `size` if it needs another; "
        "if it was traced on a GPU, trace it again on the CPU"
    )


def _declared(module: torch.nn.Module) -> DeclaredInput:
    """Returns the input that a module declares. An exported program knows its shape; other modules leave it open."""
    if isinstance(module, torch.fx.GraphModule):
        values = [node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"]
        if len(values) != 1 or not isinstance(values[0], torch.Tensor) or values[0].ndim != 4:
            raise UnsupportedModel("it takes no image; export it with one batch of images as its only input")
        dims = tuple(size if isinstance(size, int) else None for size in values[0].shape)
        return DeclaredInput(name=_INPUT, dims=dims, dtype=str(values[0].dtype).removeprefix("torch."))
    half = any(parameter.dtype == torch.float16 for parameter in module.parameters())
    return DeclaredInput(name=_INPUT, dims=(None,) * 4, dtype="float16" if half else "float32")


def _export(classifier: torch.nn.Module, example: torch.Tensor, outputs: list[str], *, free: bool) -> onnx.ModelProto:
    names: dict[str, Any] = {"input_names": [_INPUT], "output_names": outputs}
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        path = Path(temporary) / MODEL_FILE
        if any(isinstance(each, torch.jit.ScriptModule) for each in classifier.modules()):
            # Only the older exporter reads TorchScript.
            axes = {_INPUT: {0: "images"}} if free else None
            traced = torch.jit.trace(classifier, example, check_trace=False)
            torch.onnx.export(traced, (example,), path, dynamo=False, opset_version=17, dynamic_axes=axes, **names)
        else:
            shapes = ({0: torch.export.Dim.AUTO},) if free else None
            torch.onnx.export(classifier, (example,), path, dynamo=True, dynamic_shapes=shapes, verbose=False, **names)
        return read_onnx(path)


def _layer_that_reads(
    module: torch.nn.Module, run: Callable[[], object], features: np.ndarray, allowed: float
) -> str | None:
    """Returns the name of the layer whose input is `features`.

    Returns None for TorchScript and exported programs, whose layers cannot be hooked.
    """
    found: list[str] = []

    def watch(name: str, _: object, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs and not differs(pooled(inputs[0]).float().numpy(), features, allowed):
            found.append(name)

    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            layer.register_forward_pre_hook(partial(watch, name))
    run()
    return found[-1] if found else None


def _script_hints(source: Source, notes: list[str]) -> Hints:
    """Returns the hints that Ultralytics stores in a TorchScript file, and adds unusable entries to `notes`."""
    if source.format == "torchscript":
        with zipfile.ZipFile(source.path) as archive, suppress(ValueError, AttributeError):
            for name in archive.namelist():
                if name.endswith("/extra/config.txt"):
                    saved = json.loads(archive.read(name))
                    notes += unread_metadata(saved)
                    return metadata_hints(saved)
    return []
