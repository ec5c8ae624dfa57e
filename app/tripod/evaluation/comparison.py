"""Compares two models' answers to the same images, matching their classes by label and never by index."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tripod.errors import UserError
from tripod.evaluation.chance import interval, p_value
from tripod.evaluation.confusion import NONE_OF_THESE, Judged, by_class, confusion
from tripod.evaluation.labelled import ClassFinder
from tripod.models.class_names import plain


class SharedClasses:
    """One list of `labels` for two models. `places` gives, for each model, the place of each class in that list.

    "None of these" has the place `none`, after the last label.
    """

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        # Where one model has labels such as "A" and "a", only their exact spelling tells them apart.
        exact = {key for labels in (old, new) for key, count in Counter(map(plain, {*labels})).items() if count > 1}
        keys = [
            [label if plain(label) in exact else key for label, key in zip(labels, loose, strict=True)]
            for labels, loose in ((old, map(plain, old)), (new, _keys_like(new, old)))
        ]
        named = {key: label for pair in ((keys[1], new), (keys[0], old)) for key, label in zip(*pair, strict=True)}
        order = [key for key in dict.fromkeys([*keys[0], *keys[1]]) if key != NONE_OF_THESE]
        numbers = {key: number for number, key in enumerate([*order, NONE_OF_THESE])}
        self.labels = [named[key] for key in order]
        self.none = len(order)
        self.places = [[numbers[key] for key in each] for each in keys]
        self._finders = ClassFinder(old), ClassFinder(new)

    def only_in(self, side: int) -> list[str]:
        """Return the labels that only the old model (0) or only the new one (1) has."""
        return [self.labels[place] for place in sorted({*self.places[side]} - {*self.places[1 - side], self.none})]

    def called(self, name: str) -> frozenset[int]:
        """Return the places that a true label stands for, or none if neither model knows it.

        Raises `UserError` for a class number that means different classes in the two models.
        """
        if name == NONE_OF_THESE:
            return frozenset({self.none})
        old, new = (
            frozenset(places[index] for index in finder.called(name))
            for places, finder in zip(self.places, self._finders, strict=True)
        )
        if own := {place for place in old | new if plain(self.name(place)) == plain(name)}:
            return frozenset(own)
        if old and new and old.isdisjoint(new):
            raise UserError(
                f"the class {name!r} is {self.name(min(old))!r} in the old model and {self.name(min(new))!r} in the "
                "new one; name the classes by their labels"
            )
        return old | new

    def name(self, place: int) -> str:
        return NONE_OF_THESE if place == self.none else self.labels[place]


def _keys_like(new: Sequence[str], old: Sequence[str]) -> list[str]:
    """Return the new labels in the old ones' plain spelling. Only some label files list synonyms after a comma."""

    def first_names(labels: Sequence[str]) -> dict[str, str]:
        firsts = {plain(label): plain(label.partition(",")[0]) for label in labels}
        counts = Counter(firsts.values())
        return {first: key for key, first in firsts.items() if counts[first] == 1}

    olds = first_names(old)
    # One of the two must be the first name alone, or "apple, red" would match "apple, green".
    renamed = {
        key: olds[first] for first, key in first_names(new).items() if first in olds and first in (key, olds[first])
    }
    return [renamed.get(plain(label), plain(label)) for label in new]


@dataclass(frozen=True, slots=True, kw_only=True)
class Pair:
    """Both models' answers to one image, old first, as places in `SharedClasses`.

    `actual` are the places of the image's true label, and are empty if it has no label.
    """

    name: str
    answers: tuple[int, int]
    scores: tuple[float, float]
    actual: frozenset[int] = frozenset()

    @property
    def gain(self) -> int:
        """1 if only the new model is right, -1 if only the old one is, and otherwise 0."""
        return (self.answers[1] in self.actual) - (self.answers[0] in self.actual)

    def judged(self, side: int) -> Judged:
        answer = self.answers[side]
        return Judged(answer if answer in self.actual else min(self.actual), answer, self.scores[side])


def compared(pairs: Sequence[Pair], classes: SharedClasses) -> dict[str, Any]:
    """Return what changed and, if the images have labels, whether that is for the better.

    Changes are listed worst first: the answers that became wrong, and within each kind the surest.
    """

    def sureness(pair: Pair) -> float:
        return sum(score for answer, score in zip(pair.answers, pair.scores, strict=True) if answer != classes.none)

    changed = sorted((pair for pair in pairs if len(set(pair.answers)) > 1), key=lambda p: (p.gain, -sureness(p)))
    report: dict[str, Any] = {
        "images": len(pairs),
        "agreement": (len(pairs) - len(changed)) / len(pairs),
        "changed": [pair.name for pair in changed],
        "changes": [_change(pair, classes) for pair in changed],
        "only_in_old": classes.only_in(0),
        "only_in_new": classes.only_in(1),
    }
    if not pairs[0].actual:
        return report
    better, worse = ([pair.name for pair in changed if pair.gain == gain] for gain in (1, -1))
    accuracy = [sum(pair.answers[side] in pair.actual for pair in pairs) / len(pairs) for side in (0, 1)]
    cells = [confusion((pair.judged(side) for pair in pairs), classes.labels) for side in (0, 1)]
    return report | {
        "accuracy": accuracy,
        "accuracy_interval": [interval(each, len(pairs)) for each in accuracy],
        "better": better,
        "worse": worse,
        "p_value": p_value(len(better), len(worse)),
        "confusion": cells,
        "by_class": [*map(by_class, cells)],
    }


def _change(pair: Pair, classes: SharedClasses) -> dict[str, Any]:
    old, new = map(classes.name, pair.answers)
    actual = {"actual": classes.name(min(pair.actual))} if pair.actual else {}
    return {"name": pair.name, **actual, "old": old, "new": new, "scores": [*pair.scores]}


def missed_gates(report: Mapping[str, Any], min_agreement: float | None, max_drop: float | None) -> list[str]:
    """Describe each gate that the comparison misses."""
    missed = []
    if min_agreement is not None and report["agreement"] < min_agreement:
        missed.append(f"agreement is {report['agreement']:.4g}, and --min-agreement is {min_agreement:g}")
    # From the counts, since the difference of two shares can round to just above the gate.
    if max_drop is not None and (drop := (len(report["worse"]) - len(report["better"])) / report["images"]) > max_drop:
        missed.append(f"accuracy fell by {drop:.4g}, and --max-drop is {max_drop:g}")
    return missed
