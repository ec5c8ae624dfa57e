"""Turns a model's output into what each request asked for. Runs in the worker."""

import math
from collections.abc import Sequence

import numpy as np

from tripod.worker.messages import LoadRequest, Outcome, Output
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


def top_k(scores: Scores, count: int) -> tuple[list[list[int]], list[list[float]]]:
    """Returns the indices and values of each image's highest scores.

    Ties go to the lower index, so that all devices agree.
    """
    images, classes = scores.shape
    if count > _MOST_BY_SCANNING or count >= classes:
        ranked = np.argsort(-scores, axis=1, kind="stable")[:, :count]
        return ranked.tolist(), np.take_along_axis(scores, ranked, axis=1).tolist()
    left, starts = scores.copy(), np.arange(0, images * classes, classes)
    ranked, flat = np.empty((count, images), np.intp), left.reshape(-1)
    for indices in ranked:
        flat[left.argmax(axis=1, out=indices) + starts] = -math.inf
    return ranked.T.tolist(), scores.take(ranked + starts).T.tolist()


def best(scores: Scores, count: int) -> tuple[list[int], list[float]]:
    """Returns `top_k` for the scores of one image."""
    (indices,), (values,) = top_k(scores[None], count)
    return indices, values


@np.errstate(all="ignore")
def outcomes(output: Scores, load_request: LoadRequest, outputs: Sequence[Output]) -> list[Outcome]:
    finite = np.logical_and.reduce(np.isfinite(output), axis=1).tolist()
    scores = activated(output[:, : load_request.scores], load_request.activation)[:, load_request.label_offset :]
    most = max((wanted for wanted in outputs if isinstance(wanted, int)), default=0)
    indices, values = top_k(scores, most) if most else ([], [])
    results: list[Outcome] = []
    for row, wanted in enumerate(outputs):
        if not finite[row]:
            results.append(None)
        elif wanted == "raw":
            end = load_request.model.outputs - load_request.features
            results.append(output[row, load_request.label_offset : end].astype("<f4").tobytes())
        elif wanted == "embedding":
            vector = output[row, slice(*load_request.embedding or (0,))].astype(np.float64)
            results.append((vector / (np.linalg.norm(vector) or 1)).astype("<f4").tobytes())
        elif wanted == "scores":
            results.append(scores[row].tolist())
        else:
            results.append((indices[row][:wanted], values[row][:wanted]))
    return results
