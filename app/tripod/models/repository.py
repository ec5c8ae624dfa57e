"""A folder of models: which of its entries are served, with which versions, and why the others are not."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tripod.errors import UserError
from tripod.models import sources
from tripod.models.settings import read_settings
from tripod.models.triton import CONFIG, Config, read_config
from tripod.text import read_toml, user_path

Stamp = tuple[tuple[Path, int, int], ...]
"""Files, each with its size and the time of its last change."""

_MISNAMED = "is not named like a model file; if it is one, end its name in .onnx or .pt"
_LEADING_ZERO = (
    "except to requests that name that version. Triton ignores a version folder that starts with a zero; "
    "rename it if it should be the default"
)
_TO_ONNX = "convert it to ONNX"
_FOREIGN = {
    ".plan": "is a TensorRT engine; put the ONNX file that it was built from in its place",
    ".engine": "is a TensorRT engine; put the ONNX file that it was built from in its place",
    ".xml": "is OpenVINO's own format; put the ONNX file that it was made from in its place",
    ".py": "is Python code, which Tripod never runs; export the network to ONNX",
    ".dali": "is a DALI pipeline; Tripod decodes and resizes image files itself",
    ".savedmodel": f"is a TensorFlow model; {_TO_ONNX} with tf2onnx",
    ".graphdef": f"is a TensorFlow model; {_TO_ONNX} with tf2onnx",
    ".pb": f"is a TensorFlow model; {_TO_ONNX} with tf2onnx",
    ".mar": "is a TorchServe archive; unzip it into a folder",
}
# What lies beside models as a matter of course: settings, labels, notes and weights.
_COMPANIONS = (".toml", ".txt", ".json", ".csv", ".names", ".md", ".yaml", ".yml", ".data", ".onnx_data")


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """The versions in one model's folder.

    `versions` are its numbered folders, highest first. `candidates` are those that the version policy chooses among,
    and `skipped` gives the reason why each other numbered folder is not a candidate. `default_version` is what the
    folder's `tripod.toml` says, and may name a version that is not there.
    """

    config: Config
    versions: tuple[str, ...]
    candidates: tuple[str, ...]
    skipped: Mapping[str, str]
    problem: str | None
    default_version: str | None = None


def is_collection(location: str) -> bool:
    """Returns whether `location` is a folder of several models, as opposed to the folder of one model."""
    path = user_path(location)
    return path.is_dir() and not sources.is_model_folder(path) and not _is_tritons(path)


def _is_tritons(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and bool(sources.numbered(folder))


def contents(folder: Path) -> tuple[list[Path], dict[str, str]]:
    """Returns the models in a folder, and the reason why each other entry is not served, by its name."""
    models, skipped = [], {}
    for entry in sources.listed(folder):
        if entry.name.startswith(".") or (entry.suffix.lower() in _COMPANIONS and entry.is_file()):
            continue
        try:
            if sources.is_model_file(entry) or (entry.is_dir() and _holds_a_model(entry)):
                models.append(entry)
            else:
                skipped[entry.name] = why_not(entry)
        except (OSError, UserError) as error:
            skipped[entry.name] = str(error)
    return models, skipped


def _holds_a_model(folder: Path) -> bool:
    return sources.is_model_folder(folder) or len(sources.model_files(folder)) == 1 or bool(layout(folder).versions)


def why_not(path: Path) -> str:
    if not path.exists():
        return f"{path} is a link to nothing; mend it, or mount what it points to"
    if not path.is_dir() or path.suffix.lower() in _FOREIGN:
        return f"{path} {_FOREIGN.get(path.suffix.lower(), _MISNAMED)}"
    if read_config(path).kind == "ensemble":
        return f"{path} is an ensemble; send image files to the classifier in it, and Tripod preprocesses them"
    if several := sources.model_files(path):
        return f"{path} holds several model files ({', '.join(each.name for each in several)}); give each a folder"
    for place in (*sources.numbered(path), path):
        for entry in sources.listed(place):
            if reason := _FOREIGN.get(entry.suffix.lower()):
                return f"{entry} {reason}"
    return f"{path} holds no model file; add an ONNX or torch one"


def layout(path: Path) -> Layout:
    if not path.is_dir():
        return Layout(config=Config(), versions=(), candidates=(), skipped={}, problem=None)
    config, problem = Config(), None
    try:
        config = read_config(path)
    except UserError as error:
        problem = str(error)
    folders = [] if sources.has_own_model(path) else sources.numbered(path)
    versions = tuple(each.name for each in folders if sources.holds_version(each, config.filename))
    if folders and not versions:
        problem = problem or why_not(path)
    elif versions and not config.eager(versions):
        named = ", ".join(config.specific)
        problem = f"version_policy in {path / CONFIG} names {named}, but the versions are {', '.join(versions)}"
    skipped = {each.name: why_not(each) for each in folders if versions and each.name not in versions}
    candidates = _as_triton_lists(versions) if (path / CONFIG).is_file() else versions
    skipped |= {each: f"{path / each}, {_LEADING_ZERO}" for each in versions if each not in candidates}
    default_version = None
    if versions and (settings_path := path / "tripod.toml").is_file():
        try:
            default_version = read_settings(settings_path).default_version
        except UserError as error:  # The file may be holding the newest version back, so no version is shipped.
            problem = problem or str(error)
    return Layout(
        config=config,
        versions=versions,
        candidates=candidates,
        skipped=skipped,
        problem=problem,
        default_version=default_version,
    )


def _as_triton_lists(versions: tuple[str, ...]) -> tuple[str, ...]:
    """Drops folders such as `02`, as Triton does, unless that leaves none.

    A model that has only such folders was not laid out for Triton.
    """
    return tuple(each for each in versions if each == str(int(each))) or versions


def stamp(path: Path, version: str | None, label_files: Iterable[object]) -> Stamp:
    """Returns a value that changes whenever any file of this version of the model changes."""
    if path.is_dir():
        own = path / version if version else path
        shared = [
            path / name for name in ("tripod.toml", "config.json", "preprocessor_config.json", "processor_config.json")
        ]
        files = [*shared, *own.glob("*"), *own.glob("*onnx/*")]
    else:
        files = [path, *(path.with_name(path.stem + end) for end in (".toml", ".data", ".onnx.data", ".onnx_data"))]
    for settings in [each for each in files if each.suffix == ".toml"]:
        with suppress(UserError):
            if isinstance(labels := read_toml(settings).get("labels"), str):
                files.append(settings.parent / labels)
    files += [Path(each) for each in label_files if isinstance(each, str)]
    return stamp_of(each for each in files if not each.name.startswith("."))


def stamp_of(files: Iterable[Path]) -> Stamp:
    found = []
    for file in sorted(set(files)):
        with suppress(OSError, ValueError):
            if file.is_file():
                status = file.stat()
                found.append((file, status.st_size, status.st_mtime_ns))
    return tuple(found)
