"""Cross-validates a taught head by leaving out whole scenes, and finds the examples that look mislabelled."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tripod.evaluation.chance import interval
from tripod.evaluation.confusion import NONE_OF_THESE, Judged, by_class, confusion, mistakes
from tripod.teaching.nearness import Nearness
from tripod.teaching.scenes import effective_count


@dataclass(frozen=True, slots=True, kw_only=True)
class Folds:
    """Which examples are left out together: those with the same number in `numbers`.

    `scenes` counts each class's scenes. Leaving out a class's only scene would leave nothing to learn the class from,
    so its examples are left out one at a time. They are `unproven`, since that says nothing about new scenes.
    """

    numbers: np.ndarray
    scenes: Counter[int]
    unproven: np.ndarray

    @classmethod
    def of(cls, scenes: np.ndarray, classes: np.ndarray, none: int) -> Self:
        """A scene counts for the class that most of its examples have. `none` is the class "none of these"."""
        pairs = Counter(zip(scenes.tolist(), classes.tolist(), strict=True))
        most = {scene: count for (scene, _), count in reversed(pairs.most_common())}
        owned = Counter(each for (scene, each), count in pairs.items() if count == most[scene])
        counts = Counter({each: max(owned[each], 1) for each in set(classes.tolist())})
        unproven = np.array([counts[each] == 1 and each != none for each in classes.tolist()])
        numbers = np.where(unproven, scenes.max() + 1 + np.arange(len(scenes)), scenes)
        return cls(numbers=numbers, scenes=counts, unproven=unproven)

    def interval(self, is_right: np.ndarray, among: np.ndarray) -> list[float]:
        """Return the 95% interval of the accuracy `among` some examples. The unproven may be all wrong or all right."""
        proven = among & ~self.unproven
        if not (share := float(proven.sum() / among.sum())):
            return [0.0, 1.0]
        low, high = interval(float(is_right[proven].mean()), effective_count(self.numbers[proven]))
        return [low * share, high * share + 1 - share]


def best_classes(head: Nearness, classes: np.ndarray) -> list[Judged]:
    """Judge each left-out example by its best class, whatever its score."""
    best, scores = head.held_out.argmax(axis=1), head.scores(head.held_out.max(axis=1))
    return [*map(Judged, classes.tolist(), best.tolist(), scores.tolist())]


def findings(
    head: Nearness, names: Sequence[str], classes: np.ndarray, labels: Sequence[str], folds: Folds
) -> dict[str, Any]:
    """Return the cross-validated figures of `tripod teach --json`. The class after the labels is "none of these"."""
    none, called = len(labels), [*labels, NONE_OF_THESE]
    best, evidence = head.held_out.argmax(axis=1), head.held_out.max(axis=1)
    given = np.where(evidence >= head.cut, best, none)
    served = [*map(Judged, classes.tolist(), given.tolist(), head.scores(evidence).tolist())]
    cells, scenes = confusion(served, labels), {called[each]: count for each, count in sorted(folds.scenes.items())}
    return {
        "scenes": scenes,
        "unproven": [labels[each] for each in np.unique(classes[folds.unproven])],
        "accuracy": float(np.mean((best == classes)[classes != none])),
        "accuracy_interval": folds.interval(best == classes, classes != none),
        "accuracy_with_min_score": float(np.mean(given == classes)),
        "accuracy_with_min_score_interval": folds.interval(given == classes, np.ones(len(classes), bool)),
        "confusion": cells,
        "by_class": [row | {"scenes": scenes.get(row["label"], 0)} for row in by_class(cells)],
        "mistakes": mistakes(names, served, labels),
        "suspects": [
            {"name": names[row], "class": called[classes[row]], "looks_like": labels[other]}
            for row, other in _suspects(head, classes).items()
        ],
    }


def _suspects(head: Nearness, classes: np.ndarray) -> dict[int, int]:
    """Return the examples that get another class and not their own, with that class, surest first.

    Leaving out one example finds a wrong label within a scene, and leaving out its scene finds a wrong scene.
    """
    found = []
    for evidence in (head.held_out_alone, head.held_out):
        own = evidence[range(len(classes)), np.minimum(classes, head.classes - 1)]
        is_doubtful = (evidence.max(axis=1) >= head.cut) & ((own < head.cut) | (classes == head.classes))
        found += [(-evidence[row].max(), row, int(evidence[row].argmax())) for row in np.flatnonzero(is_doubtful)]
    suspects: dict[int, int] = {}
    for _, row, other in sorted(found):
        suspects.setdefault(int(row), other)
    return suspects
