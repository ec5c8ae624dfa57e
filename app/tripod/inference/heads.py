"""Post-processes a device's output in the front: scores it against words, keeps chosen labels, applies min_score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from cachetools import LRUCache

from tripod.errors import RequestError
from tripod.inference.output_options import OutputOptions, listed_classes
from tripod.models.class_names import class_index, plain
from tripod.models.thresholds import Thresholds
from tripod.models.words import Words
from tripod.supervisor.fronts import SupervisorHandle
from tripod.supervisor.routes import ServedModel
from tripod.text import nearest
from tripod.worker.messages import Outcome, Output
from tripod.worker.scores import activated
from tripod_backends import Scores

_MOST_CACHED_BYTES = 32 << 20
# So that a long list takes turns with other requests' words, and stops soon after its request does.
_PHRASES_AT_ONCE = 16

_index_of = lru_cache(16)(class_index)

Least = float | Sequence[float] | None
"""The lowest score that is kept: one for all classes, or one for each."""


@dataclass(frozen=True, slots=True)
class Head:
    """How to answer one request: the `output` to ask a device for, and a `finish` step to apply to it.

    `labels` are the names of the classes in the finished result. Where a file's results are combined, `finish` gives
    every score, and `rank` is applied to the combined scores.
    """

    labels: Sequence[str]
    output: Output
    finish: Callable[[Outcome], Outcome] | None = None
    rank: Callable[[Outcome], Outcome] | None = None


class Heads:
    """Builds the `Head` for each request, and caches the vectors of the words that were lately asked about."""

    def __init__(self, supervisor: SupervisorHandle) -> None:
        self._supervisor = supervisor
        self._matrices: LRUCache[tuple[Words, tuple[str, ...]], Scores] = LRUCache(
            _MOST_CACHED_BYTES, lambda matrix: matrix.nbytes
        )

    def known(self, model: ServedModel, options: OutputOptions, *, raw: bool = False) -> Head | None:
        """Return the head for a request, or None if its words have yet to be encoded.

        `raw` asks for the scores before Tripod's activation, as float32.
        """
        prepared = model.prepared
        if options.embed:
            return Head((), "embedding")
        if prepared.words:
            classes = _words_for(model, options, raw=raw)
            matrix = self._matrices.get((prepared.words, classes))
            if matrix is None:
                return None
            least = _least(model, options, classes)
            if options.sampling.combine:
                rank = _keeping(classes, range(len(classes)), options.top_k, least).finish
                return replace(_by_words(model, classes, matrix, 0, None), rank=rank)
            return _by_words(model, classes, matrix, None if raw else options.top_k, least)
        if raw:
            return Head(prepared.labels, "raw")
        least = _least(model, options, prepared.labels)
        if options.sampling.combine:
            kept = indices_of(model, options.classes) if options.classes else range(prepared.classes)
            return Head(prepared.labels, "scores", rank=_keeping(prepared.labels, kept, options.top_k, least).finish)
        if options.classes:
            return _keeping(prepared.labels, indices_of(model, options.classes), options.top_k, least)
        if least is None or not options.top_k:
            return Head(prepared.labels, options.top_k or "scores")
        if isinstance(least, Sequence):  # A class below the `top_k` best may pass where those do not.
            return _keeping(prepared.labels, range(prepared.classes), options.top_k, least)
        return Head(prepared.labels, options.top_k, lambda outcome: _at_least(outcome, least))

    async def learn(self, model: ServedModel, options: OutputOptions, *, raw: bool = False) -> Head:
        """Return the head for a request, after having any new words encoded."""
        while (head := self.known(model, options, raw=raw)) is None:
            words, classes = model.prepared.words, _words_for(model, options, raw=raw)
            assert words is not None
            self._matrices[words, classes] = await word_vectors(self._supervisor, words, classes)
        return head


async def word_vectors(supervisor: SupervisorHandle, words: Words, classes: Sequence[str]) -> Scores:
    phrases, vectors = words.phrases(classes), []
    for start in range(0, len(phrases), _PHRASES_AT_ONCE):
        vectors += await supervisor.encode(words, phrases[start : start + _PHRASES_AT_ONCE])
    return np.frombuffer(b"".join(vectors), np.float32).reshape(len(phrases), -1)


def caveats(model: ServedModel, options: OutputOptions) -> list[str]:
    """Return warnings for a request whose answer will not be what its options suggest."""
    prepared = model.prepared
    if not options.top_k and options.min_score is not None:
        return ["min_score has no effect when top_k is 0, which gives every score"]
    if (
        prepared.is_backbone
        and prepared.activation == "none"
        and options.top_k
        and not (prepared.words or options.embed)
    ):
        return [f"{model.name} has no classes, so these are its largest features; use embed, or tripod teach"]
    return []


def indices_of(model: ServedModel, classes: Sequence[str], labels: Sequence[str] | None = None) -> list[int]:
    index = _index_of(tuple(model.prepared.labels if labels is None else labels))
    found: list[int] = []
    for name in classes if len(classes) == 1 and plain(classes[0]) in index else listed_classes(classes):
        if plain(name) not in index:
            raise RequestError(
                "bad_request",
                f"{model.name} has no class {name[:60]!r}; the nearest is {nearest(name[:60], index)!r}. "
                "Use its labels or their numbers; only CLIP and SigLIP take any words",
            )
        found += sorted(index[plain(name)])
    return [*dict.fromkeys(found)]


def _words_for(model: ServedModel, options: OutputOptions, *, raw: bool) -> tuple[str, ...]:
    classes = tuple(listed_classes(options.classes) if options.classes else model.prepared.labels)
    if not classes:
        raise RequestError(
            "bad_request",
            f"{model.name} chooses among words, and has been given none; add ?classes=cat&classes=dog to "
            "/v1/classify, or --classes cat,dog to the command, or give it --labels",
        )
    if len(classes) == 1 and model.prepared.activation == "softmax" and not raw:
        raise RequestError(
            "bad_request",
            'a softmax over one class is always 1; add another, such as "something else", or set activation = '
            '"sigmoid" for SigLIP',
        )
    return classes


def _least(model: ServedModel, options: OutputOptions, labels: Sequence[str]) -> Least:
    """A request's `min_score` replaces all of the model's thresholds."""
    if options.min_score is not None:
        return options.min_score
    own = model.prepared.thresholds
    return _for_each(own.others, tuple(own.by_name.items()), tuple(labels)) if own.by_name else own.others


@lru_cache(16)
def _for_each(others: float | None, by_name: tuple[tuple[str, float], ...], labels: tuple[str, ...]) -> list[float]:
    return Thresholds(others, dict(by_name)).for_each(labels)


def _by_words(model: ServedModel, classes: Sequence[str], matrix: Scores, top_k: int | None, least: Least) -> Head:
    words, activation = model.prepared.words, model.prepared.activation
    assert words is not None

    def finish(outcome: Outcome) -> Outcome:
        assert isinstance(outcome, bytes)
        logits: Scores = np.float32(words.scale) * (matrix @ np.frombuffer(outcome, "<f4")) + np.float32(words.bias)
        if top_k is None:
            return logits.astype("<f4").tobytes()
        scores: Scores = activated(logits[None], activation)[0]
        listed: list[float] = scores.tolist()
        return _best_kept(listed, range(len(listed)), top_k, least) if top_k else listed

    return Head(classes, "embedding", finish)


def _keeping(labels: Sequence[str], indices: Sequence[int], top_k: int, least: Least) -> Head:
    """Return a head that keeps only the classes at `indices`.

    Their scores are not normalised again, so all are low for an image that shows none of them.
    """

    def finish(outcome: Outcome) -> Outcome:
        assert isinstance(outcome, list)
        return _best_kept(outcome, indices, top_k, least) if top_k else [outcome[index] for index in indices]

    return Head(labels, "scores", finish)


def _best_kept(scores: Sequence[float], indices: Sequence[int], top_k: int, least: Least) -> Outcome:
    """Rank the classes at `indices` that reach their thresholds. Ties go to the lower index."""
    if isinstance(least, Sequence):
        indices = [index for index in indices if scores[index] >= least[index]]
    elif least is not None:
        indices = [index for index in indices if scores[index] >= least]
    ranked = sorted(sorted(indices), key=scores.__getitem__, reverse=True)[:top_k]
    return ranked, [scores[index] for index in ranked]


def _at_least(outcome: Outcome, least: float) -> Outcome:
    assert isinstance(outcome, tuple)
    count = sum(score >= least for score in outcome[1])
    return outcome[0][:count], outcome[1][:count]
