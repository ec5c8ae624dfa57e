"""Counts which classes a model confuses, and suggests a min_score that drops its wrong answers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

NONE_OF_THESE = "none of these"


@dataclass(frozen=True, slots=True)
class Judged:
    """One labelled image: its true class, and the model's best class with its score."""

    actual: int
    predicted: int
    score: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Threshold:
    """A suggested `min_score`, the share of images still `answered`, and the share of those that are `right`."""

    min_score: float
    answered: float
    right: float


def confusion(judged: Iterable[Judged], labels: Sequence[str]) -> list[dict[str, str | int]]:
    """Return the cells of the confusion matrix that are not zero, in the order of the classes."""
    counts = Counter((each.actual, each.predicted) for each in judged)
    return [
        {"actual": labels[actual], "predicted": labels[predicted], "images": images}
        for (actual, predicted), images in sorted(counts.items())
    ]


def threshold(judged: Sequence[Judged]) -> Threshold | None:
    """Return the min_score that best separates wrong answers from right ones, or None if no threshold helps.

    It maximises Youden's index: the share of wrong answers that it drops, less the share of right ones. With no
    mistakes, it is just under the lowest score.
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
