"""Finds the models that a path or hub id stands for."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tripod.errors import UserError
from tripod.models import hub
from tripod.models.formats import SUFFIXES, FileFormat, sniff
from tripod.text import read_text, user_path

DEFAULT_MODEL = "microsoft/resnet-50"
GRAPHS = ("onnx", "tflite", "keras")
"""The formats that torch does not run."""
TENSORFLOW = (".tflite", ".keras", ".h5", ".hdf5")
_HUB_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """Where a model's files are.

    `path` is a file, or the folder of a transformers or timm model. `folder` holds the hub's config files, if there are
    any.
    """

    format: FileFormat | Literal["transformers", "timm"]
    path: Path
    folder: Path | None = None
    settings_path: Path | None = None
    shared_settings_path: Path | None = None
    """The settings of all a model's versions. It is also the `settings_path` of a version that has none of its own."""

    def files(self) -> list[Path]:
        """Returns every file that decides what the model computes, except ONNX external data."""
        found = [self.path] if self.path.is_file() else _weight_files(self.path)
        described = [self.folder / name for name in _HUB_FILES if self.folder]
        return found + [path for path in (*described, self.label_file) if path and path.is_file()]

    @property
    def label_file(self) -> Path | None:
        """The label file that Teachable Machine puts beside each of its exports, if there is one."""
        is_export = self.path.name in ("keras_model.h5", "keras_Model.h5", "model_unquant.tflite", "model.tflite")
        return _existing(self.path.with_name("labels.txt")) if is_export else None

    def processor_config(self) -> dict[str, Any]:
        """Returns the image processor's config. transformers 5 nests it in another file, and prefers that copy."""
        nested = self.hub_file("processor_config.json").get("image_processor")
        return nested if isinstance(nested, dict) else self.hub_file("preprocessor_config.json")

    def hub_file(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if self.folder and (self.folder / name).is_file() else {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); download it again") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object; download it again")
    return value


def split_name(argument: str) -> tuple[str | None, str]:
    """Splits `NAME=SOURCE` into its two parts. An existing path is never split."""
    name, equals, location = argument.partition("=")
    if not equals or user_path(argument).exists() or "/" in name:
        return None, argument
    return name, location


def default_name(location: str) -> str:
    path = user_path(location)
    if path.exists():
        return path.resolve().name if path.is_dir() else path.stem
    return path.stem if path.suffix in SUFFIXES else location.partition("@")[0].rstrip("/").rpartition("/")[2]


def locate(location: str) -> Source:
    """Returns the source that a path or a hub id stands for, and downloads a hub model if it has to."""
    path = user_path(location)
    if not path.exists():
        if not hub.HUB_ID.fullmatch(location) or path.suffix in SUFFIXES:
            raise UserError(
                f"{location} does not exist; name a model file, a folder, or a hub id such as {DEFAULT_MODEL}"
            )
        path = hub.fetch(location)
    path = path.absolute()
    if path.is_dir():
        return _in_folder(path)
    _refuse_open_clip([path])
    # Hub files describe only the file that the hub would call the model.
    folder = path.parent if path.stem in ("model", "pytorch_model") else None
    found = _existing(path.with_suffix(".toml")) or (folder and _existing(folder / "tripod.toml"))
    if folder and path.suffix != ".onnx" and (folder / "config.json").is_file() and sniff(path) == "state_dict":
        return _in_folder(folder)
    return Source(format=sniff(path), path=path, folder=folder, settings_path=found)


def locate_version(folder: Path, version: str, filename: str | None) -> Source:
    """Returns the source of one version. The model's folder supplies the files that the version's folder lacks."""
    folder = folder.absolute()
    place = folder / version
    own = locate(str(place / filename)) if filename and (place / filename).exists() else _in_folder(place)
    has_hub_files = any((place / name).is_file() for name in _HUB_FILES)
    shared = _existing(folder / "tripod.toml")
    return replace(
        own,
        folder=place if has_hub_files else folder,
        settings_path=own.settings_path or shared,
        shared_settings_path=shared,
    )


def _in_folder(folder: Path) -> Source:
    settings_path = _existing(folder / "tripod.toml")
    onnx = [path for path in _files_in(folder / "onnx") + _files_in(folder) if path.name == "model.onnx"]
    if onnx and _weight_files(folder) and not hub.has_torch():
        return Source(format=sniff(onnx[0]), path=onnx[0], folder=folder, settings_path=settings_path)
    if (folder / "config.json").is_file() and (weights := _weight_files(folder)):
        config = read_json(folder / "config.json")
        for path in weights:
            sniff(path)
        if "auto_map" in config:
            raise UserError(f"{folder} needs code of its own to load, which Tripod never runs; export it to ONNX")
        if "architecture" in config or "model_type" in config:
            is_timm = "architecture" in config and config.get("model_type") != "timm_wrapper"
            kind: Literal["timm", "transformers"] = "timm" if is_timm else "transformers"
            return Source(format=kind, path=folder, folder=folder, settings_path=settings_path)
    files = model_files(folder)
    _refuse_open_clip(files or sorted(folder.glob("open_clip_*.bin")))
    if len(files) != 1:
        found = f"several model files ({', '.join(path.name for path in files)}); name one" if files else "no model"
        raise UserError(f"{folder} holds {found}")
    settings_path = settings_path or _existing(files[0].with_suffix(".toml"))
    return Source(format=sniff(files[0]), path=files[0], folder=folder, settings_path=settings_path)


def _refuse_open_clip(files: list[Path]) -> None:
    if files and all(path.name in hub.OPEN_CLIP_WEIGHTS for path in files):
        raise hub.open_clip_refusal(files[0])


def listed(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}; check its permissions") from error


def _existing(path: Path) -> Path | None:
    return path if path.is_file() else None


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def numbered(folder: Path) -> list[Path]:
    """Returns the numbered folders, which could be versions, highest first."""
    found = (each for each in folder.glob("[0-9]*") if each.name.isascii() and each.name.isdecimal() and each.is_dir())
    return sorted(found, key=lambda each: (-int(each.name), each.name))


def _files_in(*places: Path) -> list[Path]:
    for place in places:
        if found := [path for path in sorted(place.glob("*")) if is_model_file(path)]:
            # A model may have been converted from the TensorFlow file that lies beside it.
            usual = [path for path in found if path.suffix.lower() not in TENSORFLOW]
            return [path for path in found if path.name == "model.onnx"] or usual or found
    return []


def _own_files(folder: Path) -> list[Path]:
    """Returns the model files in a folder.

    It also looks in `onnx/`, where the hub keeps them, and in `model.onnx/`, where Triton keeps a model with external
    data.
    """
    return _files_in(folder, folder / "onnx", *[folder / "model.onnx"] * folder.name.isdecimal())


def model_files(folder: Path) -> list[Path]:
    """Returns a folder's own model files, or else those of its highest version."""
    return next(filter(None, map(_own_files, (folder, *numbered(folder)))), [])


def has_own_model(folder: Path) -> bool:
    return bool(_weight_files(folder) or _own_files(folder))


def holds_version(folder: Path, filename: str | None) -> bool:
    named = [folder / filename] if filename else []
    return has_own_model(folder) or any(path.exists() and _is_servable(path) for path in named)


def _is_servable(path: Path) -> bool:
    """Returns whether a path holds a model that Tripod can serve.

    A file that config.pbtxt names may be meant for another Triton backend.
    """
    try:
        return bool(_own_files(path) if path.is_dir() else sniff(path))
    except UserError:
        return False


def _usual_files(folder: Path) -> int:
    """Counts the model files in a folder. TensorFlow's files count only where there are no others."""
    found = [path for path in folder.glob("*") if is_model_file(path)]
    return len([path for path in found if path.suffix.lower() not in TENSORFLOW] or found)


def is_model_folder(folder: Path) -> bool:
    if any((folder / name).is_file() for name in ("tripod.toml", "config.json", "config.pbtxt")):
        return bool(_weight_files(folder) or model_files(folder))
    return [path.stem for path in model_files(folder)] == ["model"] and _usual_files(folder) <= 1
