"""Finds the preprocessing that a model was trained with, by trying the usual ones on labelled images."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tripod.errors import RequestError, UserError
from tripod.evaluation.labelled import Example
from tripod.inference.front import Front
from tripod.inference.request import Answer, Request, Tensor, Unreadable
from tripod.inference.stream import read_image
from tripod.models.input_span import SPAN
from tripod.models.recipe import PRESETS, Recipe
from tripod.supervisor.routes import ServedModel
from tripod.worker.scores import activated

MOST_IMAGES = 100

_IMAGENET, _CAFFE = PRESETS["torchvision"], PRESETS["caffe"]["mean"]
_FRAMINGS = ({"resize": "crop", "crop_fraction": 0.875}, {"resize": "squash", "crop_fraction": 1.0})
# A floor on one image's probability, so that a single mislabelled image cannot decide.
_FLOOR = 1e-4


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """One recipe's settings, and how well the model did with them.

    `likelihood` is the geometric mean of the right class's score. It tells recipes apart on fewer images than `top_1`.
    """

    settings: dict[str, Any]
    top_1: float
    likelihood: float


def _scalings(order: str, channels: int, *, takes_pixels: bool) -> list[dict[str, Any]]:
    def ordered(rgb: Sequence[float]) -> tuple[float, ...]:
        return (round(sum(rgb) / 3, 4),) if channels == 1 else tuple(rgb[:: 1 if order == "rgb" else -1])

    plain = [{"range": ends, "mean": (0,), "std": (1,)} for ends in ((0, 255), (0, 1), (-1, 1), (-128, 127))]
    if takes_pixels:
        return plain[:1]
    return [
        *plain,
        {"range": (0, 1), "mean": ordered(_IMAGENET["mean"]), "std": ordered(_IMAGENET["std"])},
        {"range": (0, 255), "mean": ordered(_CAFFE[::-1]), "std": (1,)},
    ]


async def search(
    front: Front, model: ServedModel, examples: Sequence[Example], progress: Callable[[int, int], None]
) -> list[Candidate]:
    """Try the usual recipes and the one in use on a sample of the examples, and return them with the best first."""
    prepared, metadata = model.prepared, model.prepared.metadata
    current = prepared.recipe.values
    trials = [
        {**framing, "channel_order": order, **scaling}
        for framing, order in itertools.product(_FRAMINGS, ("rgb", "bgr")[: 1 + (metadata.channels == 3)])
        for scaling in _scalings(
            order, metadata.channels, takes_pixels=metadata.dtype == "uint8" and SPAN not in current
        )
    ]
    in_use = {key: tuple(current[key]) if isinstance(current[key], list) else current[key] for key in trials[0]}
    trials = [in_use, *(trial for trial in trials if trial != in_use)]
    # A label file's length has already settled the offset.
    shifts = (0, 1) if current.get("labels", "imagenet") == "imagenet" and not prepared.label_offset else (0,)
    examples = [examples[i] for i in np.unique(np.linspace(0, len(examples) - 1, MOST_IMAGES).astype(int))]
    candidates = []
    for done, trial in enumerate(trials):
        progress(done, len(trials))
        scores = await _scores(front, model, examples, Recipe({**current, **trial}, {}))
        for shift in shifts:
            rows = [(row[shift:], example) for row, example in zip(scores, examples, strict=True)]
            right = [max((row[i] for i in example.classes if i < len(row)), default=0) for row, example in rows]
            candidates.append(
                Candidate(
                    settings={**trial, "label_offset": prepared.label_offset + shift},
                    top_1=float(
                        np.mean([len(row) > 0 and int(row.argmax()) in example.classes for row, example in rows])
                    ),
                    likelihood=float(np.exp(np.log(np.maximum(right, _FLOOR)).mean())),
                )
            )
    return sorted(candidates, key=lambda candidate: -candidate.likelihood)


async def _scores(front: Front, model: ServedModel, examples: Sequence[Example], recipe: Recipe) -> np.ndarray:
    prepared = model.prepared
    framing, image = recipe.framing(prepared.metadata), recipe.image_input(prepared.metadata)
    turns = asyncio.Semaphore(2 * max(placement.max_batch for placement in model.placements))

    async def one(example: Example) -> np.ndarray:
        async with turns:
            try:
                file = read_image(example.path, front.settings.max_body)
                if isinstance(file, Unreadable):
                    raise file.error
                pixels = np.frombuffer(await front.decoders.decode(file.data, framing), np.uint8)
                tensor = image.tensor(pixels.reshape(image.pixel_shape(1))).astype(np.float32)
                (result,) = await front.classify(Request(model=model, images=[Tensor(tensor.tobytes())], output="raw"))
            except RequestError as error:
                raise UserError(f"{example.path}: {error}") from error
        if isinstance(result, Answer) and isinstance(result.outcome, bytes):
            return np.frombuffer(result.outcome, "<f4")
        return np.zeros(prepared.classes, np.float32)  # A wrong scale can overflow.

    output = np.stack(await asyncio.gather(*map(one, examples)))
    if prepared.metadata.final_activation:
        return output
    return activated(output, "sigmoid" if prepared.activation == "sigmoid" else "softmax")
