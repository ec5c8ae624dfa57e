"""Counts which classes a model confuses, and gives each class's precision and recall."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

NONE_OF_THESE = "none of these"


@dataclass(frozen=True, slots=True)
class Judged:
    """One labelled image: its true class, and the model's answer with its score.

    The classes are indices into the model's labels. The index after the last label stands for "none of these".
    """

    actual: int
    predicted: int
    score: float


def confusion(judged: Iterable[Judged], labels: Sequence[str]) -> list[dict[str, Any]]:
    """Return the cells of the confusion matrix that are not zero, in the order of the classes."""
    counts, names = Counter((each.actual, each.predicted) for each in judged), [*labels, NONE_OF_THESE]
    return [
        {"actual": names[actual], "predicted": names[predicted], "images": images}
        for (actual, predicted), images in sorted(counts.items())
    ]


def by_class(cells: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each class's precision and recall, from the cells of a confusion matrix.

    Precision is None for a class that was never the answer, and recall is None for a class that has no image.
    """
    images, answers, right = Counter[str](), Counter[str](), Counter[str]()
    for cell in cells:
        images[cell["actual"]] += cell["images"]
        answers[cell["predicted"]] += cell["images"]
        right[cell["actual"]] += cell["images"] * (cell["actual"] == cell["predicted"])
    return [
        {
            "label": label,
            "images": images[label],
            "precision": right[label] / answers[label] if answers[label] else None,
            "recall": right[label] / images[label] if images[label] else None,
        }
        for label in dict.fromkeys([*images, *answers])
    ]


def mistakes(names: Iterable[str], judged: Iterable[Judged], labels: Sequence[str]) -> list[dict[str, Any]]:
    """Return the wrong answers, worst first: wrong labels by falling score, and then the images that got no label."""
    classes = [*labels, NONE_OF_THESE]
    wrong = [(name, each) for name, each in zip(names, judged, strict=True) if each.actual != each.predicted]
    wrong.sort(key=lambda pair: (1, pair[1].score) if pair[1].predicted == len(labels) else (0, -pair[1].score))
    return [
        {"name": name, "actual": classes[each.actual], "predicted": classes[each.predicted], "score": each.score}
        for name, each in wrong
    ]
