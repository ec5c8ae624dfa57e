"""The `min_score` setting, which is one threshold for all of a model's labels or a table with one for each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from tripod.models.class_names import class_index, plain
from tripod.text import nearest

OTHER_LABELS = "*"


@dataclass(frozen=True, slots=True)
class Thresholds:
    """The lowest score at which a label is given. `others` applies to the labels that `by_name` leaves out.

    A name in `by_name` is whatever a request may call a class: its label in any letter case, a synonym or its number.
    """

    others: float | None = None
    by_name: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, setting: float | Mapping[str, float] | None) -> Self:
        if not isinstance(setting, Mapping):
            return cls(setting)
        return cls(setting.get(OTHER_LABELS), {name: each for name, each in setting.items() if name != OTHER_LABELS})

    def by_index(self, labels: Sequence[str]) -> dict[int, float]:
        """Return the thresholds of the classes that the table names. A class's exact label beats its other names."""
        if not self.by_name:
            return {}
        index = class_index(labels)
        found = {number: each for name, each in self.by_name.items() for number in index.get(plain(name), ())}
        exact = {number: self.by_name[label] for number, label in enumerate(labels) if label in self.by_name}
        return found | exact

    def for_each(self, labels: Sequence[str]) -> list[float]:
        """Return a threshold for each of `labels`. It is minus infinity for a label that has none."""
        named, others = self.by_index(labels), -math.inf if self.others is None else self.others
        return [named.get(number, others) for number in range(len(labels))]

    def unknown_name(self, labels: Sequence[str]) -> str | None:
        """Describe the first name in the table that is none of `labels`. Returns None if all the names are known."""
        index = class_index(labels) if self.by_name else {}
        name = next((name for name in self.by_name if plain(name) not in index), None)
        if name is None:
            return None
        guess = nearest(name[:60], index)
        return f"min_score names {name[:60]!r}, which is not one of its labels (the nearest is {guess!r})"
