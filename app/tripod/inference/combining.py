"""Combines the results of a file's tiles and frames into one."""

from collections.abc import Callable

import numpy as np

from tripod.errors import RequestError
from tripod.images.sampling import Combine
from tripod.inference.request import Answer, Part, PartResult
from tripod.worker.messages import Outcome


class Combination:
    """Keeps the running maximum or sum of a file's scores or embeddings, so a long video needs no more memory.

    A part that is damaged, or a region that lies outside its frame, is left out with a warning. Any other error becomes
    the file's result, since asking again may cure it.
    """

    def __init__(self, how: Combine) -> None:
        self._how = how
        self._values: np.ndarray | None = None
        self._best_at = np.empty(0, object)
        self._is_embedding = self._is_fallback = False
        self._devices: dict[str, None] = {}
        self._count = self._left_out = 0
        self._first_left_out: RequestError | None = None
        self._failure: RequestError | None = None

    def add(self, found: PartResult) -> None:
        result = found.result
        if isinstance(result, RequestError):
            if result.code in ("damaged_image", "bad_request"):
                self._first_left_out, self._left_out = self._first_left_out or result, self._left_out + 1
            else:
                self._failure = self._failure or result
            return
        self._devices[result.device] = None
        self._is_fallback |= result.fallback
        self._is_embedding, self._count = isinstance(result.outcome, bytes), self._count + 1
        stored = np.frombuffer(result.outcome, "<f4") if isinstance(result.outcome, bytes) else result.outcome
        values = np.array(stored, np.float64)
        if self._values is None:
            self._values, self._best_at = values, np.full(len(values), _boxed(found.part))
        elif self._how == "mean":
            self._values += values
        else:
            self._best_at[values > self._values] = _boxed(found.part)
            np.maximum(self._values, values, out=self._values)

    @property
    def warnings(self) -> list[str]:
        if not (self._left_out and self._count) or self._failure:
            return []
        return [f"has parts that are left out of its combined result ({self._left_out}), since {self._first_left_out}"]

    def result(self, rank: Callable[[Outcome], Outcome] | None) -> PartResult:
        """Return the file's one result. `rank` turns the combined scores into what the request asked for."""
        if self._failure or self._values is None:
            error = self._failure or self._first_left_out
            assert error is not None
            return PartResult(Part(), error)
        outcome: Outcome
        if self._is_embedding:
            outcome = (self._values / (np.linalg.norm(self._values) or 1)).astype("<f4").tobytes()
        else:
            outcome = (self._values / (self._count if self._how == "mean" else 1)).tolist()
        outcome = rank(outcome) if rank else outcome
        indices = outcome[0] if self._how == "max" and isinstance(outcome, tuple) else ()
        answer = Answer(",".join(self._devices), self._is_fallback, outcome)
        return PartResult(Part(), answer, tuple(self._best_at[index] for index in indices))


def _boxed(part: Part) -> np.ndarray:
    """Wrap a part as one element of an array, since numpy would spread a tuple over several."""
    box = np.empty((), object)
    box[()] = part
    return box
