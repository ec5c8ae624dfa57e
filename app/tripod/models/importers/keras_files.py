"""Opens a Keras file of any generation, unless that would run code from it."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tripod_backends import UnsupportedModel
from tripod_backends.toolkit import brief

_OWN_MODULES = re.compile(r"(tf_)?keras(\..*)?")
# Keras 2 saves arithmetic outside a layer as a call of a TensorFlow function by name, and that could be any.
_PURE_FUNCTIONS = re.compile(
    r"(math|nn|linalg|image|__operators__)\.\w+|cast|concat|stack|unstack|split|reshape|transpose|squeeze|expand_dims"
    r"|reverse|identity|clip_by_value|pad|shape|(compat\.v1\.)?(shape|pad|transpose|squeeze|gather)"
)
_PURE_OPERATORS = ("Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Cast", "StridedSlice", "Relu6", "Mean")


def open_network(path: Path) -> Any:
    try:
        version, config = _described(path)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UnsupportedModel(
            f"it is damaged, or holds weights and no network ({brief(error, 100)}); save it with model.save()"
        ) from error
    if code := next(_code_in(config), None):
        raise UnsupportedModel(
            f"it holds {code}, and Tripod runs no code from a Keras file; where it was trained, run: "
            'model.export("model.onnx", format="onnx")'
        )
    # Keras 3 cannot read all that Keras 2 wrote, Teachable Machine's exports among it.
    if version.startswith("2."):
        import tf_keras as keras
    else:
        import keras
    try:
        return keras.models.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        raise UnsupportedModel(
            f"Keras cannot open it ({brief(error, 300)}); a model with layers of its own must be exported to ONNX"
        ) from error


def _described(path: Path) -> tuple[str, Any]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
            config.pop("compile_config", None)  # Losses and metrics are not loaded.
            return json.loads(archive.read("metadata.json"))["keras_version"], config
    import h5py

    with h5py.File(path, "r") as file:
        version = file.attrs["keras_version"]
        return version.decode() if isinstance(version, bytes) else version, json.loads(file.attrs["model_config"])


def _code_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        kind, module = value.get("class_name"), value.get("module")
        function = value.get("function")
        if kind in ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper"):
            yield f"a {kind} layer"
        elif module and not _OWN_MODULES.fullmatch(str(module)) and (module, kind) != ("builtins", "function"):
            yield f"an object of the module {module}"
        elif function is not None and not _PURE_FUNCTIONS.fullmatch(str(function)):
            yield f"a call of {function}"
        elif isinstance(node := value.get("node_def"), dict) and node.get("op") not in _PURE_OPERATORS:
            yield f"the operator {node.get('op')}"
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _code_in(inner)
