"""The entry point of the importer process."""

import dataclasses
import importlib.util
import logging
import warnings
from pathlib import Path

from tripod.errors import CacheFull, UserError
from tripod.models.external import read_onnx
from tripod.models.importers import processors, resnet
from tripod.models.importers.hints import Hints, hub_hints
from tripod.models.importers.onnx_graph import import_graph
from tripod.models.metadata import ImportOptions, ModelMetadata
from tripod.models.pruning import is_full
from tripod.models.sources import Source
from tripod.processes.garbage import rare_collections
from tripod_backends import BackendError, UnsupportedModel
from tripod_backends.toolkit import brief

_TORCH = ["torch", "onnxscript"]
_NEEDS: dict[str, tuple[str, list[str]]] = {
    "onnx": ("", []),
    "torchscript": ("torch", _TORCH),
    "export": ("torch", _TORCH),
    "transformers": ("torch", [*_TORCH, "transformers"]),
    "timm": ("torch", [*_TORCH, "timm"]),
    "state_dict": ("torch", [*_TORCH, "torchvision", "timm"]),
    "tflite": ("tflite", ["ai_edge_litert"]),
    "keras": ("keras", ["tensorflow", "tf_keras", "tf2onnx"]),
}
"""For each format, the extra that it needs and the packages that show it is there."""


class Importer:
    """Imports one model, inside the importer process."""

    def run(self, source: Source, options: ImportOptions, folder: Path) -> ModelMetadata:
        """Imports a model, writes its repaired ONNX form into `folder`, and returns its metadata."""
        # Exporters talk at length about things that the operator can do nothing about.
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        try:
            with rare_collections():
                return _import(source, options, folder)
        except Exception as error:
            if is_full(error):
                raise CacheFull(getattr(error, "strerror", None) or brief(error, 100)) from error
            if isinstance(error, BackendError):
                raise UserError(f"{source.path} cannot be served: {error}") from error
            if isinstance(error, OSError):
                raise UserError(f"importing {source.path} failed: {error}; check its permissions") from error
            raise


def _import(source: Source, options: ImportOptions, folder: Path) -> ModelMetadata:
    config = source.hub_file("config.json")
    is_resnet = source.format == "transformers" and resnet.can_import(source.path, config)
    extra, packages = ("", []) if is_resnet else _NEEDS[source.format]
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise UserError(
            f"{source.path} is a {source.format} model, which needs {missing[0]}; "
            f"run: pip install 'tripod-server[{extra}]'"
        )
    if source.format in ("keras", "tflite"):
        from tripod.models.importers import tensorflow_files

        convert = tensorflow_files.import_keras if source.format == "keras" else tensorflow_files.import_tflite
        return convert(source, options, folder)
    notes: list[str] = []
    hints: Hints = hub_hints(config, source.processor_config(), notes)
    unmatched = None
    if preprocess := processors.transformers_processor(source):
        hints, unmatched = processors.proven(hints, preprocess, config.get("model_type"))
    if source.format == "onnx":
        metadata = import_graph(read_onnx(source.path), options, hints, folder)
    elif is_resnet:
        metadata = import_graph(resnet.import_resnet(source.path, config, notes), options, hints, folder, proven=True)
    else:
        from tripod.models.importers.torch_export import import_torch

        try:
            metadata = import_torch(source, options, hints, folder)
        except UnsupportedModel as error:
            if is_full(error) or source.format != "transformers":
                raise
            cause = f"{unmatched}; choose a model that takes plain pixels" if unmatched else error
            raise UnsupportedModel(f"it is a {config.get('model_type')} model, and {cause}") from error
    return dataclasses.replace(metadata, unmatched=metadata.unmatched or unmatched, notes=[*metadata.notes, *notes])
