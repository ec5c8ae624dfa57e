"""Finds a model's classes by the names that people give them: labels in any spelling, or numbers."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from tripod.models.labels import imagenet


def plain(name: str) -> str:
    name = unicodedata.normalize("NFC", name).replace("_", " ").replace("\u00a0", " ").strip().casefold()
    return name.lstrip("0") or "0" if name.isdecimal() else name


def class_index(labels: Sequence[str]) -> dict[str, set[int]]:
    """Maps every name for a class to its outputs: numbers, WordNet ids, synonyms within a label, and whole labels.

    Where two kinds of name collide, the kind that is later in that list wins.
    """
    index = {str(number): {number} for number in range(len(labels))}
    if len(labels) in (1000, 1001):
        background = labels[0] == "background"
        index |= {synset: {number + background} for number, synset in enumerate(imagenet())}
    for names_of in (lambda label: label.split(","), lambda label: [label]):
        named = defaultdict(set)
        for number, label in enumerate(labels):
            for name in names_of(label):
                named[plain(name)].add(number)
        index |= named
    return index
