"""Suggests a `min_score` that drops a model's wrong answers, and shows what each threshold would cost.

Every function here takes images that were judged by their best class, before any threshold.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tripod.evaluation.confusion import Judged

_FEWEST_FOR_A_LABEL = 5
_STEPS = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Threshold:
    """A `min_score`, the share of images still `answered`, and the share of those answers that are `right`."""

    min_score: float
    answered: float
    right: float


def threshold(judged: Sequence[Judged]) -> Threshold | None:
    """Return the min_score that best separates wrong answers from right ones, or None if no threshold helps.

    It maximises Youden's index: the share of wrong answers that it drops, less the share of right ones. With no
    mistakes, it is just under the lowest score.
    """
    right, wrong = _sorted_scores(judged)
    if not len(right):
        return None
    candidates = np.unique(np.floor(right * 100) / 100)
    dropped = np.searchsorted(wrong, candidates)
    gains = dropped / max(len(wrong), 1) - np.searchsorted(right, candidates) / len(right)
    if len(wrong) and gains.max() <= 0:
        return None
    return _effect(float(candidates[gains.argmax()]), right, wrong)


def thresholds_by_label(judged: Sequence[Judged], labels: Sequence[str], common: float | None) -> dict[str, float]:
    """Return a threshold for each label whose answers it sorts into right and wrong better than `common` does."""

    def sorted_well(answers: Sequence[Judged], least: float | None) -> int:
        return sum((least is None or each.score >= least) == (each.actual == each.predicted) for each in answers)

    by_label = defaultdict(list)
    for each in sorted(judged, key=lambda each: each.predicted):
        if each.predicted < len(labels):
            by_label[labels[each.predicted]].append(each)
    return {
        label: own.min_score
        for label, answers in by_label.items()
        if len(answers) >= _FEWEST_FOR_A_LABEL
        and (own := threshold(answers))
        and sorted_well(answers, own.min_score) > sorted_well(answers, common)
    }


def trade_off(judged: Sequence[Judged]) -> list[Threshold]:
    """Return the effect of evenly spaced thresholds, from 0 or the lowest score to 1 or the highest."""
    right, wrong = _sorted_scores(judged)
    scores = [0, 1, *(each.score for each in judged)]
    return [_effect(least, right, wrong) for least in np.linspace(min(scores), max(scores), _STEPS + 1).tolist()]


def _sorted_scores(judged: Sequence[Judged]) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the right answers and of the wrong ones."""
    return (
        np.sort([each.score for each in judged if each.actual == each.predicted]),
        np.sort([each.score for each in judged if each.actual != each.predicted]),
    )


def _effect(least: float, right: np.ndarray, wrong: np.ndarray) -> Threshold:
    kept_right, kept_wrong = int((right >= least).sum()), int((wrong >= least).sum())
    answered = kept_right + kept_wrong
    return Threshold(
        min_score=least, answered=answered / (len(right) + len(wrong)), right=kept_right / max(answered, 1)
    )
