"""Learns a head from a folder for each class, or from words."""

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tripod.errors import UserError
from tripod.evaluation.confusion import NONE_OF_THESE, Judged, confusion
from tripod.images.files import images_in
from tripod.inference.front import Front
from tripod.inference.heads import word_vectors
from tripod.inference.vectors import embed_all
from tripod.models.prepare import Prepared
from tripod.models.sources import listed
from tripod.supervisor.supervisor import Supervisor
from tripod.teaching import nearness
from tripod.text import printable

log = logging.getLogger(__name__)

MOST_EXAMPLES = 10_000
_FEWEST = 2


@dataclass(frozen=True, slots=True)
class Linear:
    """A linear head, which computes logits from an embedding of unit length."""

    weights: np.ndarray
    bias: float

    @property
    def classes(self) -> int:
        return len(self.weights)


@dataclass(frozen=True, slots=True, kw_only=True)
class Lesson:
    """A fitted head with its backbone, the settings that the new model needs, and a report for the user."""

    backbone: Prepared
    head: nearness.Nearness | Linear
    settings: Mapping[str, Any]
    report: Mapping[str, Any]


def embedding_parts(backbone: Prepared) -> list[int]:
    """Return the size of each part of an embedding: a class token and the mean of all tokens, or just one vector."""
    start, end = backbone.embedding or (0, 0)
    return (
        [backbone.metadata.outputs, end - backbone.metadata.outputs]
        if start < backbone.metadata.outputs < end
        else [end - start]
    )


def examples_in(folder: Path) -> dict[str, list[str]]:
    """Return the image files in each subfolder, by class. Raises `UserError` if there are too few or too many."""
    entries = [each for each in listed(folder) if not each.name.startswith(".") and each.name != "__MACOSX"]
    found: dict[str, list[str]] = {}
    for each in filter(Path.is_dir, entries):
        found.setdefault(printable(unicodedata.normalize("NFC", each.name)), []).extend(images_in(each))
    if loose := [each.name for each in entries if not each.is_dir()]:
        log.info("Passing over %d files that are in no class's folder, such as %s", len(loose), loose[0])
    if len(found) < _FEWEST:
        raise UserError(f"{folder} holds {len(found)} folders; give it one for each class, and at least {_FEWEST}")
    _check_counts({name: len(files) for name, files in found.items()})
    if (total := sum(map(len, found.values()))) > MOST_EXAMPLES:
        raise UserError(
            f"{folder} holds {total} examples, and the limit is {MOST_EXAMPLES}; a few dozen a class will do"
        )
    return found


def _check_counts(counts: Mapping[str, int]) -> None:
    for name, count in counts.items():
        if count < _FEWEST:
            raise UserError(
                f"the class {name} has {count} usable images; give at least {_FEWEST}, and better 5 or more"
            )


async def from_examples(front: Front, examples: Mapping[str, Sequence[str]]) -> Lesson:
    """Embed the examples and fit a head to them. The report's accuracy leaves out each example in turn."""
    labels, backbone = list(examples), front.pinned().prepared
    names = [name for files in examples.values() for name in files]
    vectors = await embed_all(front, names, map(Path, names))
    places = [each.place for each in vectors]
    classes = np.repeat(range(len(labels)), [*map(len, examples.values())])[places]
    counts = dict(zip(labels, np.bincount(classes, minlength=len(labels)).tolist(), strict=True))
    _check_counts(counts)
    head = nearness.fit(
        nearness.balanced(np.stack([each.values for each in vectors]), embedding_parts(backbone)), classes
    )
    best, is_answered = head.held_out.argmax(axis=1), head.held_out.max(axis=1) >= head.cut
    given = np.where(is_answered, best, len(labels))
    judged = [Judged(int(actual), int(found), 0) for actual, found in zip(classes, given, strict=True)]
    is_doubtful = is_answered & (head.held_out[range(len(classes)), classes] < head.cut)
    report = {
        "classes": counts,
        "failed": len(names) - len(vectors),
        "devices": sorted({each.device for each in vectors}),
        "accuracy": float(np.mean(best == classes)),
        "accuracy_with_min_score": float(np.mean(given == classes)),
        "min_score": nearness.MIN_SCORE,
        "confusion": confusion(judged, [*labels, NONE_OF_THESE]),
        "suspects": [
            {"name": names[places[row]], "class": labels[classes[row]], "looks_like": labels[best[row]]}
            for row in sorted(np.flatnonzero(is_doubtful), key=lambda row: -head.held_out[row].max())
        ],
    }
    return Lesson(
        backbone=backbone, head=head, settings={"min_score": nearness.MIN_SCORE, "labels": labels}, report=report
    )


async def from_words(supervisor: Supervisor, backbone: Prepared, classes: Sequence[str]) -> Lesson:
    """Build a head that gives the same scores for `classes` as the CLIP or SigLIP backbone does."""
    if (words := backbone.words) is None:
        raise UserError(
            f"{backbone.model.name} reads no words; use CLIP or SigLIP, such as google/siglip-base-patch16-224, "
            "or give a folder of examples"
        )
    if len(classes) < 2 and backbone.activation == "softmax":
        raise UserError('a softmax over one class is always 1; add another, such as "something else"')
    head = Linear(words.scale * await word_vectors(supervisor, words, classes), words.bias)
    least = {} if backbone.min_score is None else {"min_score": backbone.min_score}
    settings = {"activation": backbone.activation, **least, "labels": list(classes)}
    return Lesson(
        backbone=backbone, head=head, settings=settings, report={"classes": dict.fromkeys(classes, 0), **least}
    )
