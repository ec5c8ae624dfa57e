"""Fetches a model from the Hugging Face hub, and keeps it at the commit that it first had."""

import hashlib
import logging
import os
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tripod.errors import UserError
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


def has_torch() -> bool:
    return find_spec("torch") is not None


def fetch(reference: str) -> Path:
    """The hub's own cache follows a branch whenever any program asks for it, so the commit is noted in Tripod's."""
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
    """The one that the repository's settings name. Those are a stranger's, and must not read the host's files."""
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
    """Another library may have cached the weights without the preprocessing. timm keeps that in config.json."""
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


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, list_repo_files, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not (sys.stderr and sys.stderr.isatty()):  # Its bars would land among the log's lines.
        disable_progress_bars()
    log.info("Fetching %s from the Hugging Face hub", repository)
    try:
        names = list_repo_files(repository, revision=revision)
        for patterns in _weights():
            if patterns[0] in names:
                # The file that is looked for comes last, so that a folder that has it is whole.
                first = [*_DESCRIPTIONS, *patterns[1:]]
                folder = Path(str(snapshot_download(repository, revision=revision, allow_patterns=first)))
                labels = [path.relative_to(folder).as_posix()] if (path := label_file(folder)) else []
                snapshot_download(repository, revision=folder.name, allow_patterns=[patterns[0], *labels])
                return folder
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
    raise UserError(f"{repository} has no safetensors, PyTorch or ONNX weights; choose another model")
