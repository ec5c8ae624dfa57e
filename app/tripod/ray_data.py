"""A classifier for Ray Data's `map_batches`. Reading, scheduling and retrying are Ray's."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tripod.classifier import Classifier
from tripod.config import Settings, load_settings
from tripod.errors import RequestError, UserError
from tripod_backends import Limits

log = logging.getLogger(__name__)

_IMAGE_COLUMNS = ("bytes", "image")
_ADDED_COLUMNS = {"label": "string", "score": "float32", "device": "string", "error": "string"}
# An actor that gave these to its rows would fail them faster than the sound actors answer, and so take most of the job.
_ACTOR_ERRORS = ("no_device", "model_unavailable")


class RayClassifier:
    """Adds the columns `label`, `score`, `device` and `error` to batches that have the column `bytes` or `image`.

    It takes the arguments of `Classifier`. Unless they name a device, it runs on the GPUs that Ray gave its actor, or
    on the CPU if Ray gave it none.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        if (gpus := _assigned_gpus()) is not None:
            settings |= settings_for(gpus, load_settings(settings))
        self._classifier = Classifier(model, **settings)

    def __call__(self, batch: Any, **options: Any) -> dict[str, Any]:
        """Classify one batch. `options` are those of `Classifier.classify`, from `map_batches`'s `fn_kwargs`."""
        try:
            import pyarrow as pa
        except ImportError as error:
            raise UserError("Ray Data is not installed; run: pip install 'tripod-server[ray]'") from error
        columns = _as_columns(batch)
        images = _images_in(columns)
        results = self._classifier.classify(images, top_k=1, **options)
        if len(results) != len(images):
            raise UserError(f"a row holds one result, but fn_kwargs {sorted(options)} gave several; add combine")
        rows = [*map(_row, results)]
        # Ray would infer another type for a column that is empty in one batch, and the files' schemas would differ.
        return {
            **columns,
            **{key: pa.array([row.get(key) for row in rows], kind) for key, kind in _ADDED_COLUMNS.items()},
        }

    def close(self) -> None:
        """End the worker processes. They also end with the actor, so a Ray job need not call this."""
        self._classifier.close()


def settings_for(gpus: float, given: Settings) -> dict[str, Any]:
    """Return the settings that keep an actor to its share of the node's GPUs, except for those that were given."""
    if given.device != ("auto",):
        return {}
    if not gpus:  # Ray hides no card from an actor that asked for none, so `auto` would take other actors' cards.
        log.info("Ray gave this actor no GPU, so it runs on the CPU; to use one, give map_batches num_gpus=1")
        return {"device": "cpu"}
    # Ray has set CUDA_VISIBLE_DEVICES, so the actor's cards are numbered from 0.
    found: dict[str, Any] = {"device": [f"cuda:{number}" for number in range(max(1, round(gpus)))]}
    if gpus < 1 and not given.memory_limit:
        found["memory_limit"] = f"{100 * gpus * Limits().share:g}%"
    return found


def _assigned_gpus() -> float | None:
    """Return how many GPUs Ray gave the actor that this process is, or None if it is no actor."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized() and (context := ray.get_runtime_context()).get_actor_id()):
        return None
    return float(context.get_assigned_resources().get("GPU", 0))


def _as_columns(batch: Any) -> Mapping[str, Any]:
    """Return a batch of any of Ray's formats as a numpy array for each column."""
    if isinstance(batch, Mapping):
        return batch
    from ray.data.block import BlockAccessor

    return dict(BlockAccessor.for_block(batch).to_numpy())


def _images_in(columns: Mapping[str, Sequence[Any]]) -> list[Any]:
    if taken := [key for key in _ADDED_COLUMNS if key in columns]:
        remedy = f"first call rename_columns({{{taken[0]!r}: 'given_{taken[0]}'}})"
        raise UserError(f"the dataset has a column {taken[0]}, which the results would replace; {remedy}")
    if not (name := next((key for key in _IMAGE_COLUMNS if key in columns), None)):
        remedy = "read the files with ray.data.read_binary_files, or rename the images' column"
        raise UserError(f"the dataset has no column bytes or image, but {', '.join(columns)}; {remedy}")
    # Hugging Face's datasets hold an image as its bytes and its path, of which either may be missing.
    return [each.get("bytes") or each.get("path") if isinstance(each, Mapping) else each for each in columns[name]]


def _row(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return the added cells for one result. An answer of "none of these" has only a device."""
    if error := result.get("error"):
        if error["code"] in _ACTOR_ERRORS:
            raise RequestError(error["code"], error["detail"])
        return {"error": error["detail"]}
    return {"device": result["device"], **next(iter(result["predictions"]), {})}
