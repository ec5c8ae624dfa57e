"""Fetches a model from the Hugging Face hub, unless the cache has it already."""

import logging
import re
from pathlib import Path

from tripod.errors import UserError
from tripod_backends.errors import brief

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
    return _cached(repository, revision or None) or _download(repository, revision or None)


def has_weights(folder: Path) -> bool:
    return any((folder / patterns[0]).is_file() for patterns in _WEIGHTS)


def _cached(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repository, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    shards = list(folder.glob(_WEIGHTS[1][1]))
    if (folder / _WEIGHTS[1][0]).is_file() and not (shards and len(shards) == int(shards[0].stem.rpartition("-")[2])):
        return None
    # Another library may have cached the weights alone. A timm model keeps its preprocessing in config.json.
    described = (folder / "preprocessor_config.json").is_file() or "pretrained_cfg" in Path(config).read_text("utf-8")
    known_absent = try_to_load_from_cache(repository, "preprocessor_config.json", revision=revision) is not None
    return folder if has_weights(folder) and (described or known_absent) else None


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, file_exists, hf_hub_download, snapshot_download

    log.info("Fetching %s from the Hugging Face hub", repository)
    try:
        folder = Path(hf_hub_download(repository, "config.json", revision=revision)).parent
        for name in _DESCRIPTIONS[1:]:
            try:
                hf_hub_download(repository, name, revision=revision)
            except errors.RemoteEntryNotFoundError:
                continue
        for patterns in _WEIGHTS:
            if not file_exists(repository, patterns[0], revision=revision):
                continue
            if len(patterns) == 1:  # This call's progress bar counts bytes.
                hf_hub_download(repository, patterns[0], revision=revision)
            else:
                snapshot_download(repository, revision=revision, allow_patterns=patterns)
            return folder
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repository} has no revision {revision}; check it on the model's page") from error
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise UserError(
            f"{repository} is neither a path here nor a transformers or timm model on the Hugging Face hub; "
            "check the spelling, and set HF_TOKEN if it is private or gated"
        ) from error
    except Exception as error:
        raise UserError(
            f"{repository} is not a path here, and could not be fetched from the Hugging Face hub ({brief(error, 200)}); "
            "check the spelling and the network, or download it elsewhere and name the folder"
        ) from error
    raise UserError(f"{repository} has no safetensors, PyTorch or ONNX weights; choose another model")
