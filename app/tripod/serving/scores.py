"""From a model's output to what each request asked for. Runs in the worker."""

from collections.abc import Sequence

import numpy as np

from tripod.serving.messages import RAW, Outcome
from tripod_backends import Scores


def activated(output: Scores, activation: str) -> Scores:
    if activation == "softmax":
        powers = np.exp(output - output.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -output)))
    return output


def best(scores: Scores, count: int) -> np.ndarray:
    """The indices of the highest scores. Ties go to the lower index, so that every device orders them alike."""
    if count >= len(scores):
        return np.argsort(-scores, kind="stable")
    candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def outcomes(output: Scores, activation: str, label_offset: int, top_ks: Sequence[int]) -> list[Outcome]:
    finite = np.asarray(np.isfinite(output).all(axis=1))
    with np.errstate(all="ignore"):
        scores = activated(output, activation)[:, label_offset:]
    results: list[Outcome] = []
    for row, top_k in enumerate(top_ks):
        if not finite[row]:
            results.append(None)
        elif top_k == RAW:
            results.append(output[row, label_offset:].astype("<f4").tobytes())
        elif top_k == 0:
            results.append(scores[row].tolist())
        else:
            indices = best(scores[row], top_k)
            results.append((indices.tolist(), scores[row, indices].tolist()))
    return results
