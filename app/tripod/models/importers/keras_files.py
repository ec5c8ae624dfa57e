"""Opens a Keras file of any generation, unless that would run code from it."""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tripod.models.importers.keras_config import name_modules, parts_of, use_float32
from tripod_backends import UnsupportedModel
from tripod_backends.toolkit import brief

_OWN_MODULES = re.compile(r"(tf_)?keras(\..*)?")
# Keras 2 saves arithmetic outside a layer as a call of a TensorFlow function by name, and that could be any.
_PURE_FUNCTIONS = re.compile(
    r"(math|nn|linalg|image|__operators__)\.\w+|cast|concat|stack|unstack|split|reshape|transpose|squeeze|expand_dims"
    r"|reverse|identity|clip_by_value|pad|shape|(compat\.v1\.)?(shape|pad|transpose|squeeze|gather)"
)
_PURE_OPERATORS = ("Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Cast", "StridedSlice", "Relu6", "Mean")
_UNKNOWN_CLASS = re.compile(r"(?:Unknown [\w ]+:|Could not locate \w+) '?([\w>]+)")
_EXPORT = 'where it was trained, run: model.export("model.onnx", format="onnx")'


def open_network(path: Path, scratch: Path) -> tuple[Any, list[str]]:
    """Returns a Keras file's network, and the repairs that it needed.

    `scratch` holds a repaired copy of the file while Keras reads it.
    """
    try:
        version, config = _described(path)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UnsupportedModel(
            f"it is damaged, or holds weights and no network ({brief(error, 100)}); save it with model.save()"
        ) from error
    if code := next(_code_in(config), None):
        raise UnsupportedModel(f"it holds {code}, and Tripod runs no code from a Keras file; {_EXPORT}")
    # Keras 3 cannot read all that Keras 2 wrote, Teachable Machine's exports among it.
    if version.startswith("2."):
        import tf_keras as keras
    else:
        import keras
    repairs = []
    if replaced := use_float32(config):
        repairs.append(f"it computes in float32, although it was saved in {' and '.join(sorted(replaced))}")
    if not version.startswith("2.") and name_modules(config, _operations(keras.Operation)):
        repairs.append("the arithmetic between its layers was looked up among Keras's operations")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        readable = _copy(path, Path(folder), config if repairs else None)
        try:
            return keras.models.load_model(readable, compile=False, safe_mode=True), repairs
        except Exception as error:
            if own := _UNKNOWN_CLASS.search(str(error)):
                raise UnsupportedModel(
                    f"it holds {own[1]}, which is no part of Keras, and Tripod runs no code for it; {_EXPORT}"
                ) from error
            raise UnsupportedModel(
                f"Keras {keras.__version__} cannot open this file of Keras {version} ({brief(error, 300)}); {_EXPORT}"
            ) from error


def _operations(base: Any) -> dict[str, str]:
    """Maps the name of each class in `keras.ops` that derives from `base` to the class's module."""
    found: dict[str, str] = {}
    for each in base.__subclasses__():
        if ".ops." in each.__module__:
            found |= {each.__name__: each.__module__, **_operations(each)}
    return found


def _copy(path: Path, folder: Path, config: Any) -> Path:
    """Returns the file, or a copy of it, under the suffix by which Keras knows its format.

    If `config` is given, it replaces the network's description in the copy.
    """
    is_archive = zipfile.is_zipfile(path)
    copy = folder / ("model.keras" if is_archive else "model.h5")
    if config is None and path.suffix == copy.suffix:
        return path
    if config is None:
        shutil.copyfile(path, copy)
    elif is_archive:
        with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as changed:
            for name in archive.namelist():
                changed.writestr(name, json.dumps(config) if name == "config.json" else archive.read(name))
    else:
        import h5py

        with h5py.File(shutil.copyfile(path, copy), "r+") as file:
            file.attrs["model_config"] = json.dumps(config)
    return copy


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


def _code_in(config: Any) -> Iterator[str]:
    for value in parts_of(config):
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
