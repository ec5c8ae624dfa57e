"""The importer process's one entry point."""

import importlib.util
import logging
import warnings
from pathlib import Path

from tripod.errors import CacheFull, UserError
from tripod.models.external import read_onnx
from tripod.models.facts import Facts, Wishes
from tripod.models.importers import resnet
from tripod.models.importers.hints import Hints, hub_hints
from tripod.models.importers.onnx_graph import import_graph
from tripod.models.pruning import is_full
from tripod.models.sources import Source
from tripod_backends import BackendError
from tripod_backends.toolkit import brief

_NEEDS = {"transformers": ["transformers"], "timm": ["timm"], "state_dict": ["torchvision", "timm"]}


class Importer:
    """The object inside an importer's process."""

    def run(self, source: Source, wishes: Wishes, folder: Path) -> Facts:
        """Writes the repaired ONNX model into `folder`."""
        # Exporters talk at length about things that the operator can do nothing about.
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        try:
            return _import(source, wishes, folder)
        except Exception as error:
            if is_full(error):
                raise CacheFull(getattr(error, "strerror", None) or brief(error, 100)) from error
            if isinstance(error, BackendError):
                raise UserError(f"{source.path} cannot be served: {error}") from error
            if isinstance(error, OSError):
                raise UserError(f"importing {source.path} failed: {error}; check its permissions") from error
            raise


def _import(source: Source, wishes: Wishes, folder: Path) -> Facts:
    config = source.hub_file("config.json")
    hints: Hints = hub_hints(config, source.hub_file("preprocessor_config.json"))
    if source.format == "onnx":
        return import_graph(read_onnx(source.path), wishes, hints, folder)
    if source.format == "transformers" and resnet.can_import(source.path, config):
        return import_graph(resnet.import_resnet(source.path, config), wishes, hints, folder)
    for package in ["torch", "onnxscript", *_NEEDS.get(source.format, [])]:
        if importlib.util.find_spec(package) is None:
            raise UserError(
                f"{source.path} is a {source.format} model, which needs {package}; "
                "run: pip install 'tripod-server[torch]'"
            )
    from tripod.models.importers.torch_export import import_torch

    return import_torch(source, wishes, hints, folder)
