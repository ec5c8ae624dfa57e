"""Runs a model on image files, and keeps both the answer that a server would give and the best classes behind it."""

import logging
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from tripod.errors import RequestError
from tripod.evaluation.confusion import NONE_OF_THESE, Judged
from tripod.inference.front import Front
from tripod.inference.heads import Head
from tripod.inference.output_options import OutputOptions
from tripod.inference.stream import classify_all, head_for
from tripod.models.class_names import plain
from tripod.supervisor.routes import Pin, ServedModel

log = logging.getLogger(__name__)

_KEPT = 5

Prediction = tuple[int, float]
"""A class's index and its score."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranking:
    """One image's five `best` classes, and the five that are `served`, which are those that reach their `min_score`."""

    best: Sequence[Prediction]
    served: Sequence[Prediction]
    device: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranker:
    """A loaded model, with the threshold of each of its classes."""

    front: Front
    model: ServedModel
    head: Head
    thresholds: np.ndarray

    @classmethod
    async def of(cls, front: Front, model: ServedModel) -> Self:
        head = await head_for(front, model, OutputOptions(top_k=0))
        thresholds = np.array(model.prepared.thresholds.for_each(head.labels))
        return cls(front=front, model=model, head=head, thresholds=thresholds)

    @property
    def labels(self) -> Sequence[str]:
        return self.head.labels

    async def rank(self, paths: Sequence[Path], pin: Pin = None) -> AsyncIterator[Ranking | None]:
        """Yield each image's ranking, in order. An image that fails is logged, and yields None."""
        places = iter(paths)
        async for (result,) in classify_all(self.front, self.model, paths, self.head, pin):
            path = next(places)
            if isinstance(result, RequestError):
                log.warning("%s: %s", path, result)
                yield None
                continue
            scores = np.asarray(result.outcome, np.float64)
            passing = np.where(scores >= self.thresholds, scores, -np.inf)
            yield Ranking(best=_five_best(scores), served=_five_best(passing), device=result.device)

    def judge(self, classes: Collection[int], predictions: Sequence[Prediction], score_if_none: float) -> Judged:
        """Judge the first of `predictions` against an image's true `classes`. Either is empty for "none of these"."""
        none = len(self.labels)
        index, score = predictions[0] if predictions else (none, score_if_none)
        if predictions and plain(self.labels[index]) == NONE_OF_THESE:  # A model may have such a class of its own.
            index = none
        return Judged(index if index in classes else min(classes, default=none), index, score)


def _five_best(scores: np.ndarray) -> list[Prediction]:
    indices = np.argsort(-scores, kind="stable")[:_KEPT].tolist()
    return [(index, float(scores[index])) for index in indices if scores[index] > -np.inf]
