"""From a model's output to what each request asked for. Runs in the worker."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tripod.worker.messages import Outcome, Output
from tripod_backends import Scores

# Up to here, finding the highest that is left, again and again, is quicker than sorting.
_MOST_BY_SCANNING = 100


def activated(output: Scores, activation: str) -> Scores:
    if activation == "softmax":
        powers = np.exp(output - output.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -output)))
    return output


def best(scores: Scores, count: int) -> NDArray[np.intp]:
    """The indices of each row's highest scores. Ties go to the lower index, so that every device orders them alike."""
    if count > _MOST_BY_SCANNING or count >= scores.shape[1]:
        return np.argsort(-scores, axis=1, kind="stable")[:, :count]
    left, rows = scores.copy(), np.arange(len(scores))
    indices = np.empty((len(scores), count), np.intp)
    for place in range(count):
        indices[:, place] = found = left.argmax(axis=1)
        left[rows, found] = -np.inf
    return indices


def outcomes(output: Scores, activation: str, label_offset: int, outputs: Sequence[Output]) -> list[Outcome]:
    finite = np.asarray(np.isfinite(output).all(axis=1))
    with np.errstate(all="ignore"):
        scores = activated(output, activation)[:, label_offset:]
    ranked = best(scores, max((each for each in outputs if isinstance(each, int)), default=0))
    results: list[Outcome] = []
    for row, wanted in enumerate(outputs):
        if not finite[row]:
            results.append(None)
        elif wanted == "raw":
            results.append(output[row, label_offset:].astype("<f4").tobytes())
        elif wanted == "scores":
            results.append(scores[row].tolist())
        else:
            indices = ranked[row, :wanted]
            results.append((indices.tolist(), scores[row, indices].tolist()))
    return results
