"""Learns a head from labelled examples, or from words."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tripod.errors import UserError
from tripod.evaluation.confusion import NONE_OF_THESE, Judged
from tripod.evaluation.labelled import Labelled, read_labelled, require_labels
from tripod.inference.heads import word_vectors
from tripod.models.class_names import plain
from tripod.models.prepare import Prepared
from tripod.progress import progress_bar
from tripod.supervisor.supervisor import Supervisor
from tripod.teaching import nearness, validation
from tripod.teaching.scenes import scenes_of
from tripod.teaching.vector_cache import Embedded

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
    """A fitted head with its backbone, the settings that the new model needs, and a report for the user.

    `held_out` judges each example by its best class, in a head that was fitted without its scene.
    """

    backbone: Prepared
    head: nearness.Nearness | Linear
    settings: Mapping[str, Any]
    report: Mapping[str, Any]
    held_out: Sequence[Judged] = ()


def embedding_parts(backbone: Prepared) -> list[int]:
    """Return the size of each part of an embedding: a class token and the mean of all tokens, or just one vector."""
    start, end = backbone.embedding or (0, 0)
    return (
        [backbone.metadata.outputs, end - backbone.metadata.outputs]
        if start < backbone.metadata.outputs < end
        else [end - start]
    )


def examples_in(source: Path) -> Labelled:
    """Read a folder for each class, or a CSV file. Raises `UserError` if there are too few or too many examples."""
    examples = require_labels(read_labelled(source))
    examples = examples if source.is_dir() else _with_one_spelling(examples)
    if (total := len(examples.labels)) > MOST_EXAMPLES:
        raise UserError(
            f"{source} holds {total} examples, and the limit is {MOST_EXAMPLES}; a few dozen a class will do"
        )
    _counts(examples, [*examples.labels])
    return examples


def _with_one_spelling(examples: Labelled) -> Labelled:
    """Join typed labels such as "Red fox" and "red_fox" under the commonest. Single letters keep their case."""
    commonest: dict[str, str] = {}
    chosen = {
        label: commonest.setdefault(plain(label) if len(label) > 1 else label, label)
        for label, _ in Counter(examples.labels.values()).most_common()
    }
    for label, other in chosen.items():
        if label != other:
            log.warning("%s: taking the label %r as %r", examples.source, label, other)
    labels = {name: chosen[label] for name, label in examples.labels.items()}
    return replace(examples, labels=labels, classes=sorted(commonest.values()))


def _counts(examples: Labelled, usable: Sequence[str]) -> dict[str, int]:
    """Return each class's number of usable images, with "none of these" last. Raises `UserError` for too few."""
    found = Counter(examples.labels[name] for name in usable)
    counts = {label: found[label] for label in examples.classes if label != NONE_OF_THESE}
    if not counts or len(counts) + (found[NONE_OF_THESE] >= _FEWEST) < _FEWEST:
        raise UserError(
            f"{examples.source} has examples of just {' and '.join(map(repr, examples.classes))}; give at least "
            f"{_FEWEST} classes, or one class and {_FEWEST} or more images of {NONE_OF_THESE!r}"
        )
    for label, count in counts.items():
        if count < _FEWEST:
            raise UserError(
                f"the class {label} has {count} usable images; give at least {_FEWEST}, and better 5 or more"
            )
    return counts | ({NONE_OF_THESE: found[NONE_OF_THESE]} if found[NONE_OF_THESE] else {})


def from_examples(backbone: Prepared, examples: Labelled, embedded: Embedded) -> Lesson:
    """Fit a head to the examples' vectors. Its `min_score` and its report come from leaving out each scene in turn."""
    counts = _counts(examples, embedded.names)
    labels, numbers = [each for each in counts if each != NONE_OF_THESE], {each: n for n, each in enumerate(counts)}
    classes = np.array([numbers[examples.labels[name]] for name in embedded.names])
    vectors = nearness.balanced(embedded.vectors, embedding_parts(backbone))
    with progress_bar("Fitting", len(classes)) as advance:
        folds = validation.Folds.of(scenes_of(vectors), classes, none=len(labels))
        head = nearness.fit(vectors, classes[:, None] == np.arange(len(labels)), folds.numbers, advance)
    report = {
        "classes": counts,
        "failed": len(examples.labels) - len(classes),
        "skipped": len(examples.unlabelled),
        "embedded": len(classes) - embedded.cached,
        "cached": embedded.cached,
        "devices": embedded.devices,
        "min_score": nearness.MIN_SCORE,
        **validation.findings(head, embedded.names, classes, labels, folds),
    }
    return Lesson(
        backbone=backbone,
        head=head,
        settings={"min_score": nearness.MIN_SCORE, "labels": labels},
        report=report,
        held_out=validation.best_classes(head, classes),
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
    least = {key: value for key, value in backbone.recipe.values.items() if key == "min_score"}
    settings = {"activation": backbone.activation, **least, "labels": list(classes)}
    return Lesson(
        backbone=backbone, head=head, settings=settings, report={"classes": dict.fromkeys(classes, 0), **least}
    )
