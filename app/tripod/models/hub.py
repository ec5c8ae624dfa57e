"""Fetches a model from the Hugging Face hub, unless the cache has it already."""

import fnmatch
import logging
import re
from pathlib import Path

from tripod.errors import UserError
from tripod_backends.toolkit import brief

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(@[\w./-]+)?")
_DESCRIPTIONS = ["config.json", "preprocessor_config.json", "tripod.toml"]
# In order of preference. Code is never fetched.
_WEIGHTS = (
    ["model.safetensors"],
    ["model.safetensors.index.json", "model-*-of-*.safetensors"],
    ["pytorch_model.bin"],
    ["model.onnx", "model.onnx?data"],
    ["onnx/model.onnx", "onnx/model.onnx?data"],
)


def fetch(reference: str) -> Path:
    repository, _, revision = reference.partition("@")
    folder = _cached(repository, revision or None)
    # Another library may have cached the weights without the preprocessing. timm keeps that in config.json.
    if folder and ((folder / "preprocessor_config.json").is_file() or _is_timm(folder)):
        return folder
    try:
        return _download(repository, revision or None)
    except UserError as error:
        if folder is None:
            raise
        log.warning("Using the cached copy, which has no preprocessor_config.json: %s", error)
        return folder


def _is_timm(folder: Path) -> bool:
    return (folder / "config.json").is_file() and b"pretrained_cfg" in (folder / "config.json").read_bytes()


def _cached(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for patterns in _WEIGHTS:
        try:
            found = try_to_load_from_cache(repository, patterns[0], revision=revision)
        except (OSError, ValueError):
            return None
        if isinstance(found, str):
            folder = Path(found).parents[patterns[0].count("/")]
            shards = list(folder.glob(_WEIGHTS[1][1]))
            whole = patterns != _WEIGHTS[1] or (shards and len(shards) == int(shards[0].stem.rpartition("-")[2]))
            return folder if whole else None
    return None


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    log.info("Fetching %s from the Hugging Face hub", repository)
    try:
        names = list_repo_files(repository, revision=revision)
        for patterns in _WEIGHTS:
            if patterns[0] in names:
                # The weights come last, so that a folder that has them is whole.
                for name in (
                    name for each in (*_DESCRIPTIONS, *reversed(patterns)) for name in fnmatch.filter(names, each)
                ):
                    path = Path(hf_hub_download(repository, name, revision=revision))
                return path.parents[patterns[0].count("/")]
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repository} has no revision {revision}; check it on the model's page") from error
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise UserError(
            f"{repository} is neither a path here nor a transformers or timm model on the Hugging Face hub; "
            "check the spelling, and set HF_TOKEN if it is private or gated"
        ) from error
    except Exception as error:
        raise UserError(
            f"{repository} is not a path here, and could not be fetched from the Hugging Face hub "
            f"({brief(error, 200)}); "
            "check the spelling and the network, or download it elsewhere and name the folder"
        ) from error
    raise UserError(f"{repository} has no safetensors, PyTorch or ONNX weights; choose another model")
