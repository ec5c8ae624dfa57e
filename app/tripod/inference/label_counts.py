"""Counts each model's best labels for `tripod_predictions_total`, in a bounded number of series."""

from tripod.supervisor.fronts import Series

FAMILY = "tripod_predictions"
NONE_OF_THESE = ""
OTHER = "(other)"
"""The label under which a result is counted when its own label would be one series too many."""
MOST_OWN_LABELS = 1000
MOST_REQUEST_WORDS = 100
MOST_SERIES = 10_000


class LabelCounts:
    """One front's count of results by model, version and best label.

    Labels get a series as they first win. A model's own labels and the words that requests bring have separate limits,
    so a client that sends new words all day cannot crowd out the model's own.
    """

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str, str], int] = {}
        self._named: dict[tuple[str, str, bool], int] = {}

    def add(self, model: str, version: str, label: str, *, is_own: bool) -> None:
        try:
            self._counts[model, version, label] += 1
        except KeyError:
            # `rate` sees only the change between two scrapes, so this series must be there before its first count.
            self._counts.setdefault((model, version, NONE_OF_THESE), 0)
            if label != NONE_OF_THESE:
                named = self._named.get((model, version, is_own), 0)
                if named < (MOST_OWN_LABELS if is_own else MOST_REQUEST_WORDS) and len(self._counts) < MOST_SERIES:
                    self._named[model, version, is_own] = named + 1
                else:
                    label = OTHER
            self._counts[model, version, label] = self._counts.get((model, version, label), 0) + 1

    def series(self) -> dict[Series, float]:
        sample = f"{FAMILY}_total"
        return {
            (FAMILY, sample, (("model", model), ("version", version), ("label", label))): count
            for (model, version, label), count in self._counts.items()
        }
