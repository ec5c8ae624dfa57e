"""Fetches a model from the Hugging Face hub, and keeps it at the commit that it first had."""

import fnmatch
import hashlib
import json
import logging
import os
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tripod.errors import UserError
from tripod.models.formats import SUFFIXES
from tripod.text import read_toml
from tripod_backends.toolkit import brief, cache_folder

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(@[\w./-]+)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_DESCRIPTIONS = [
    *("config.json", "preprocessor_config.json", "processor_config.json", "tripod.toml"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "spiece.model", "tokenizer.model"),
    *("vocab.json", "merges.txt"),
]
# Each in order of preference. Code is never fetched.
_TORCH = (["model.safetensors"], ["model.safetensors.index.json", "model-*-of-*.safetensors"], ["pytorch_model.bin"])
_ONNX = (["model.onnx", "model.onnx?data"], ["onnx/model.onnx", "onnx/model.onnx?data"])
_ONNX_DATA = [f"{folder}model.onnx{mark}data" for folder in ("", "onnx/") for mark in "._"]
OPEN_CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


def has_torch() -> bool:
    return find_spec("torch") is not None


def fetch(reference: str) -> Path:
    """Returns the local folder of a hub model, and downloads the model if it is not there.

    The hub's own cache follows a branch whenever any program asks for it, so the commit is pinned in Tripod's cache.
    """
    repository, _, revision = reference.partition("@")
    pin = cache_folder() / "hub" / hashlib.sha256(f"{repository}@{revision or 'main'}".encode()).hexdigest()[:32]
    commit = None
    with suppress(OSError, ValueError):
        commit = (found := _COMMIT.fullmatch(pin.read_text())) and found[0]
    folder = _cached(repository, commit or revision or None)
    if not folder or not (_is_described(folder) and _can_import(folder)):
        try:
            folder = _download(repository, commit or (folder.name if folder else revision or None))
        except UserError as error:
            if folder is None:
                raise
            log.warning("Using the cached copy, which may lack files: %s", error)
    if folder.name != commit:
        log.info("%s stays at commit %s; name another with %s@COMMIT", repository, folder.name, repository)
        try:
            pin.parent.mkdir(parents=True, exist_ok=True)
            pin.write_text(folder.name)
        except OSError as error:
            log.warning("Its commit cannot be noted (%s); set TRIPOD_CACHE_DIR to a writable folder", error.strerror)
    return folder


def label_file(folder: Path) -> Path | None:
    """Returns the label file that a repository's settings name, if any.

    A stranger wrote those settings, so a path outside the repository is refused.
    """
    settings = folder / "tripod.toml"
    labels = read_toml(settings).get("labels") if settings.is_file() else None
    if not isinstance(labels, str) or labels == "imagenet":
        return None
    path = Path(os.path.normpath(folder / labels))
    if labels.startswith("~") or not path.is_relative_to(folder) or ".." in Path(labels).parts:
        raise UserError(
            f"{settings} names the label file {labels!r}, which is outside the repository; "
            "download the model to a folder and correct that, or choose another"
        )
    return path


def _is_described(folder: Path) -> bool:
    """Returns whether a cached repository has its preprocessing and labels as well as its weights.

    Another library may have fetched the weights alone. timm keeps its preprocessing in config.json.
    """
    has_processor = any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json"))
    has_labels = (labels := label_file(folder)) is None or labels.is_file()
    if b'"text_config"' in _config(folder) and not (folder / "tokenizer_config.json").is_file():
        return False
    return has_labels and (has_processor or (folder / "tripod.toml").is_file() or b"pretrained_cfg" in _config(folder))


def _can_import(folder: Path) -> bool:
    is_onnx = any((folder / patterns[0]).is_file() for patterns in _ONNX)
    return is_onnx or has_torch() or b'"ResNetForImageClassification"' in _config(folder)


def _config(folder: Path) -> bytes:
    return (folder / "config.json").read_bytes() if (folder / "config.json").is_file() else b""


def _weights() -> tuple[list[str], ...]:
    return (*_TORCH, *_ONNX) if has_torch() else (*_ONNX, *_TORCH)


def _cached(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for patterns in _weights():
        try:
            found = try_to_load_from_cache(repository, patterns[0], revision=revision)
        except (OSError, ValueError):
            return None
        if isinstance(found, str):
            folder = Path(found).parents[patterns[0].count("/")]
            shards = list(folder.glob(_TORCH[1][1]))
            whole = patterns != _TORCH[1] or (shards and len(shards) == int(shards[0].stem.rpartition("-")[2]))
            return folder if whole else None
    return None


def open_clip_refusal(what: object) -> UserError:
    return UserError(
        f"{what} is in open_clip's format, which Tripod does not load; choose the model's edition for transformers, "
        "such as google/siglip-base-patch16-224 or openai/clip-vit-base-patch32, or export its image side to ONNX"
    )


def _file_names(repository: str, revision: str | None) -> list[str]:
    """Lists a repository's files. Where a mirror serves files but no listing, it asks for each that Tripod can use."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, list_repo_files

    try:
        return list_repo_files(repository, revision=revision)
    except (errors.HfHubHTTPError, ValueError) as error:
        unlisted = error
    names = []
    for name in (*_DESCRIPTIONS, *(patterns[0] for patterns in _weights()), *_ONNX_DATA, *OPEN_CLIP_WEIGHTS):
        try:
            get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            # After any other failure the file may exist, and the model's answers may depend on it.
            if error.response.status_code not in (403, 404):
                raise
        else:
            names.append(name)
    if not names:
        raise unlisted
    return names


def _download_files(repository: str, revision: str | None, names: list[str], patterns: list[str]) -> Path:
    """Downloads a repository's config files and one kind of weights from one commit, and returns their folder."""
    from huggingface_hub import errors, hf_hub_download

    def download(name: str) -> Path:
        nonlocal revision
        folder = Path(str(hf_hub_download(repository, name, revision=revision))).parents[name.count("/")]
        revision = folder.name
        return folder

    data = [name for pattern in patterns[1:] for name in fnmatch.filter(_ONNX_DATA, pattern)]
    folders = [download(name) for name in (*_DESCRIPTIONS, *data) if name in names]
    if folders and (labels := label_file(folders[0])):
        try:
            download(labels.relative_to(folders[0]).as_posix())
        except errors.EntryNotFoundError as error:
            raise UserError(
                f"the tripod.toml of {repository} names the label file {labels.name}, which could not be fetched; "
                "download the model to a folder and correct that, or try again"
            ) from error
    # The file that `_cached` looks for comes last, so that a folder that has it is whole. Shards are counted there.
    folder = download(patterns[0])
    if patterns == _TORCH[1]:
        shards = json.loads((folder / patterns[0]).read_bytes())["weight_map"].values()
        for name in sorted({name for name in fnmatch.filter(shards, patterns[1]) if "/" not in name}):
            download(name)
    return folder


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not (sys.stderr and sys.stderr.isatty()):  # Its bars would land among the log's lines.
        disable_progress_bars()
    log.info("Fetching %s from the Hugging Face hub", repository)
    try:
        names = _file_names(repository, revision)
        for patterns in _weights():
            if patterns[0] in names:
                return _download_files(repository, revision, names, patterns)
    except UserError:
        raise
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repository} has no revision {revision}; check it on the model's page") from error
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise UserError(
            f"{repository} is neither a path here nor a transformers or timm model on the Hugging Face hub; "
            "check the spelling, and set HF_TOKEN if it is private or gated"
        ) from error
    except PermissionError as error:
        raise UserError(f"cannot write to {error.filename}; set HF_HOME to a writable folder") from error
    except Exception as error:
        raise UserError(
            f"{repository} is not a path here, and could not be fetched from the Hugging Face hub "
            f"({brief(error, 200)}); "
            "check the spelling and the network, or download it elsewhere and name the folder"
        ) from error
    if any(name in names for name in OPEN_CLIP_WEIGHTS):
        raise open_clip_refusal(repository)
    others = [name for name in names if name.endswith((*SUFFIXES, ".bin"))]
    remedy = f"download one of its other files ({', '.join(others[:4])}) and name that" if others else "choose another"
    raise UserError(f"{repository} has no model.safetensors, pytorch_model.bin or model.onnx; {remedy}")
