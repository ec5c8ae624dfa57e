"""Solves a large positive definite system in float32, in the memory of one matrix.

`np.linalg.inv` works on several float64 copies, which is 3 GB for 10,000 rows, and cannot report its progress.
"""

from collections.abc import Callable

import numpy as np

_BLOCK = 384


def inverse_factor(rows: Callable[[int, int], np.ndarray], size: int) -> np.ndarray:
    """Return the inverse of a matrix's Cholesky factor. With that as `F`, the matrix's inverse is `F.T @ F`.

    `rows(start, stop)` gives `matrix[start:stop, :stop]`. It is called once for each block of rows, from the top.
    """
    factor = np.zeros((size, size), np.float32)
    for start in range(0, size, _BLOCK):
        stop = min(start + _BLOCK, size)
        block = rows(start, stop)
        # The factor is triangular, so going block by block halves the work.
        earlier = [(first, first + _BLOCK) for first in range(0, start, _BLOCK)]
        left = np.empty((stop - start, start), np.float32)
        for first, last in earlier:
            left[:, first:last] = block[:, :last] @ factor[first:last, :last].T
        corner = np.linalg.inv(np.linalg.cholesky(block[:, start:] - left @ left.T)).astype(np.float32)
        factor[start:stop, start:stop] = np.tril(corner)
        left = -corner @ left
        for first, last in earlier:
            factor[start:stop, first:last] = left[:, first:] @ factor[first:start, first:last]
    return factor


def solve(factor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `inverse(matrix) @ values`, from the matrix's `inverse_factor`."""
    return np.asarray(factor.T @ (factor @ values))
