"""A head that scores a class by nearness to its examples: kernel ridge regression on unit vectors.

A linear head has an opinion on every image. This one falls to zero far from the examples, and so can abstain.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MIN_SCORE = 0.5
# At the mean distance between two examples, nearness has fallen to exp(-_SHARPNESS). More refuses more.
_SHARPNESS = 2.25
_RIDGE = 0.1
_LEAST_DISTANCE = 1e-3
_LEAST_CUT = 0.02


@dataclass(frozen=True, slots=True, kw_only=True)
class Nearness:
    """A fitted head, which scores each class by an image's nearness to the examples.

    An image's evidence is `exp(gamma * (examples @ image - 1)) @ weights`, and evidence of `cut` scores `MIN_SCORE`.
    `held_out` is each example's evidence from a head that was fitted without it.
    """

    examples: np.ndarray
    gamma: float
    weights: np.ndarray
    cut: float
    held_out: np.ndarray

    @property
    def classes(self) -> int:
        return int(self.weights.shape[1])


def balanced(vectors: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Scale each vector to unit length, so that each of its parts, whose sizes are given, adds as much to it."""
    parts = np.split(vectors, np.cumsum(sizes)[:-1], axis=1)
    units = [part / np.maximum(np.linalg.norm(part, axis=1, keepdims=True), 1e-12) for part in parts]
    return np.asarray(np.concatenate(units, axis=1) / len(sizes) ** 0.5, np.float32)


def fit(examples: np.ndarray, classes: np.ndarray) -> Nearness:
    count, targets = len(examples), np.eye(classes.max() + 1, dtype=np.float32)[classes]
    kernel = examples @ examples.T - 1
    gamma = _SHARPNESS / max(-float(kernel.sum(dtype=np.float64)) / (count * (count - 1)), _LEAST_DISTANCE)
    np.exp(gamma * kernel, out=kernel)
    kernel[np.diag_indices(count)] += _RIDGE
    inverse = np.linalg.inv(kernel)
    weights = inverse @ targets
    held_out = targets - weights / np.diag(inverse)[:, None]  # Leaving one out has this closed form.
    own, rival = held_out[targets > 0], np.where(targets > 0, -np.inf, held_out).max(axis=1)
    return Nearness(examples=examples, gamma=gamma, weights=weights, cut=_cut(own, rival), held_out=held_out)


def _cut(own: np.ndarray, rival: np.ndarray) -> float:
    """Return the threshold that lies as many deviations below the own class's mean evidence as above its best rival's.

    There are no images from outside the classes, so the other classes' examples stand in for them.
    """
    above, below = float(own.std()) + 1e-3, float(rival.std()) + 1e-3
    return max((float(own.mean()) * below + float(rival.mean()) * above) / (above + below), _LEAST_CUT)
