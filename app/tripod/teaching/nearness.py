"""A head that scores a class by nearness to its examples: kernel ridge regression on unit vectors.

A linear head has an opinion on every image. This one's evidence shrinks far from the examples, so it can abstain.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tripod.teaching.cholesky import inverse_factor, solve
from tripod.teaching.scenes import mean_distance

MIN_SCORE = 0.5
# At the mean distance between two examples, nearness has fallen to exp(-_SHARPNESS). More refuses more.
_SHARPNESS = 2.25
_RIDGE = 0.1
_MOST_EXCESS = 0.9
_LEAST_DISTANCE = 1e-3
_LEAST_CUT = 0.02
LEAST_EVIDENCE = 1e-3


@dataclass(frozen=True, slots=True, kw_only=True)
class Nearness:
    """A fitted head, which scores each class by an image's nearness to the examples.

    An image's evidence is `exp(gamma * (examples @ image - 1)) @ weights + bias`, and evidence of `cut` scores
    `MIN_SCORE`. `held_out` is each example's evidence from a head that was fitted without its scene, and
    `held_out_alone` from one that was fitted without just that example.
    """

    examples: np.ndarray
    gamma: float
    weights: np.ndarray
    bias: np.ndarray
    cut: float
    held_out: np.ndarray
    held_out_alone: np.ndarray

    @property
    def classes(self) -> int:
        return int(self.weights.shape[1])

    def scores(self, evidence: np.ndarray) -> np.ndarray:
        """Return the scores that the written model gives for this evidence."""
        odds = (np.maximum(evidence / self.cut, 0) + LEAST_EVIDENCE) ** 2
        return np.asarray(odds / (1 + odds))


def balanced(vectors: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Scale each vector to unit length, so that each of its parts, whose sizes are given, adds as much to it."""
    parts = np.split(vectors, np.cumsum(sizes)[:-1], axis=1)
    units = [part / np.maximum(np.linalg.norm(part, axis=1, keepdims=True), 1e-12) for part in parts]
    return np.asarray(np.concatenate(units, axis=1) / len(sizes) ** 0.5, np.float32)


def fit(
    examples: np.ndarray,
    targets: np.ndarray,
    scenes: np.ndarray,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Nearness:
    """Fit a head. A row of `targets` is true for the example's class, and all false for "none of these".

    Examples with the same number in `scenes` are left out together.
    """
    count, order = len(examples), np.argsort(scenes, kind="stable")
    examples, wanted = examples[order], targets[order].astype(np.float32)  # Each scene is now one run of rows.
    gamma = _SHARPNESS / max(mean_distance(examples), _LEAST_DISTANCE)

    def kernel_rows(start: int, stop: int) -> np.ndarray:
        progress(start**3 // count**2, count)  # The work so far grows with the cube of the rows.
        rows: np.ndarray = np.exp(gamma * (examples[start:stop] @ examples[:stop].T - 1))
        rows[range(stop - start), range(start, stop)] = 1 + _RIDGE
        return rows

    factor = inverse_factor(kernel_rows, count)
    weights = solve(factor, wanted)
    # Leaving a set of examples out has a closed form, which needs only that set's block of the kernel's inverse.
    alone = wanted - weights / np.einsum("ij,ij->j", factor, factor)[:, None]
    together = alone.copy()
    _, starts, sizes = np.unique(scenes[order], return_index=True, return_counts=True)
    for start, stop in zip(starts[sizes > 1], (starts + sizes)[sizes > 1], strict=True):
        together[start:stop] = wanted[start:stop] - solve(
            _block_factor(factor[start:, start:stop]), weights[start:stop]
        )
    # What an example takes from the sum of the weights when it is left out has a closed form too.
    total, pull = weights.sum(axis=0), solve(factor, np.ones((count, 1), np.float32))
    lost = np.add.reduceat(pull * (wanted - together), starts).repeat(sizes, axis=0)
    has_class = np.add.reduceat(wanted, starts) > 0
    class_scenes = has_class.sum(axis=0, dtype=np.float32)
    scenes_left, fewest = class_scenes - has_class.repeat(sizes, axis=0), float(class_scenes.min())
    excess = _excess(total, class_scenes, fewest)
    together = _less(together, _excess(total - lost, scenes_left, fewest))
    # An example whose scene stays in hardly changes the excess, so the whole head's is used for it.
    alone = np.where(sizes.repeat(sizes)[:, None] == 1, together, _less(alone, excess))
    held_out, held_out_alone = (each[np.argsort(order)] for each in (together, alone))
    return Nearness(
        examples=examples,
        gamma=gamma,
        weights=weights / (1 - excess),
        bias=_less(np.zeros_like(total), excess),
        cut=_cut(held_out, targets),
        held_out=held_out,
        held_out_alone=held_out_alone,
    )


def _excess(total_weights: np.ndarray, scenes: np.ndarray, fewest: float) -> np.ndarray:
    """Return what each class gets from the regression only because it has more scenes than the smallest class.

    Every scene adds a little for any image, even for one at the mean distance from all examples. If that counted as
    evidence, the largest class would take the images of the small ones, and foreign images too.
    """
    for_any_image = math.exp(-_SHARPNESS) * total_weights
    return np.asarray(np.minimum(for_any_image * (1 - fewest / np.maximum(scenes, 1)), _MOST_EXCESS))


def _less(values: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Return the regression's values as evidence: without the excess, and still 1 for a class's own examples."""
    return np.asarray((values - excess) / (1 - excess))


def _block_factor(columns: np.ndarray) -> np.ndarray:
    return inverse_factor(lambda start, stop: columns[:, start:stop].T @ columns[:, :stop], columns.shape[1])


def _cut(evidence: np.ndarray, targets: np.ndarray) -> float:
    """Return the evidence that parts the examples' own classes from the classes that they should not get.

    The other classes' examples stand in for images from outside the classes. Examples of "none of these" are such
    images, and they can raise the cut.
    """
    own, is_none = evidence[targets], ~targets.any(axis=1)
    rivals = np.where(targets, -np.inf, evidence).max(axis=1)
    groups = [group for group in (rivals[~is_none], rivals[is_none]) if len(group) > 1 and np.isfinite(group).all()]
    return max(_LEAST_CUT, *(_between(own, group) for group in groups))


def _between(own: np.ndarray, rival: np.ndarray) -> float:
    """Return the value that lies as many deviations below the mean of `own` as above the mean of `rival`."""
    above, below = float(own.std()) + 1e-3, float(rival.std()) + 1e-3
    return (float(own.mean()) * below + float(rival.mean()) * above) / (above + below)
