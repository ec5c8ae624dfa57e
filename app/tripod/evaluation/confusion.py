"""What a model takes for what, and the least score that would spare its mistakes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

NONE_OF_THESE = "none of these"


@dataclass(frozen=True, slots=True)
class Judged:
    """One labelled image, and its best prediction."""

    actual: int
    predicted: int
    score: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Threshold:
    """The share of these images that would keep an answer under `min_score`, and the share of those that is right."""

    min_score: float
    answered: float
    right: float


def confusion(judged: Iterable[Judged], labels: Sequence[str]) -> list[dict[str, str | int]]:
    """The cells that are not zero, in the order of the classes."""
    counts = Counter((each.actual, each.predicted) for each in judged)
    return [
        {"actual": labels[actual], "predicted": labels[predicted], "images": images}
        for (actual, predicted), images in sorted(counts.items())
    ]


def threshold(judged: Sequence[Judged]) -> Threshold | None:
    """Where the share of wrong answers that is dropped most exceeds that of right ones, which is Youden's index.

    With no mistakes, it is just under the lowest score. None if no threshold helps.
    """
    right = np.sort([each.score for each in judged if each.actual == each.predicted])
    wrong = np.sort([each.score for each in judged if each.actual != each.predicted])
    if not len(right):
        return None
    candidates = np.unique(np.floor(right * 100) / 100)
    dropped = np.searchsorted(wrong, candidates)
    gains = dropped / max(len(wrong), 1) - np.searchsorted(right, candidates) / len(right)
    if len(wrong) and gains.max() <= 0:
        return None
    least = float(candidates[gains.argmax()])
    kept_right, kept_wrong = int((right >= least).sum()), int((wrong >= least).sum())
    answered = kept_right + kept_wrong
    return Threshold(min_score=least, answered=answered / len(judged), right=kept_right / answered)
