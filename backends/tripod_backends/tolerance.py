"""Decides when two runs of a model count as the same answer."""

import numpy as np
from numpy.typing import ArrayLike


def tolerance(*precisions: str, quantised: bool = False) -> float:
    """Returns the relative difference that rounding can explain, given every number format involved."""
    if quantised:
        return 0.25
    if "bf16" in precisions:
        return 0.1
    return 0.03 if {"fp16", "float16"}.intersection(precisions) else 1e-3


def relative_difference(found: ArrayLike, expected: ArrayLike) -> float:
    """Returns the largest difference divided by the largest expected value, or infinity if any value is not finite."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    if found.shape != expected.shape or not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return float("inf")
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30))


def differs(found: ArrayLike, expected: ArrayLike, allowed: float) -> bool:
    return relative_difference(found, expected) > allowed
