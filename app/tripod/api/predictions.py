"""Records what the models answered, on every protocol: in the counter by label, and in the prediction log."""

import hashlib
import heapq
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import orjson

from tripod.api.body import parsed
from tripod.api.calls import Call
from tripod.inference.label_counts import NONE_OF_THESE
from tripod.inference.request import Answer, ImageFile, Result, Tensor, Upload
from tripod.supervisor.routes import ServedModel
from tripod.worker.scores import best

MOST_LOGGED_PREDICTIONS = 100
# How many predictions the log holds for a response that had plain scores.
_BEST_OF_SCORES = 5


class Recorder:
    """Records the results of one request.

    `labels` name the classes. `kept` gives the class of each plain score, if the request asked for only some classes.
    """

    __slots__ = ("_call", "_kept", "_labels", "_model")

    def __init__(self, call: Call, model: ServedModel, labels: Sequence[str], kept: Sequence[int] = ()) -> None:
        self._call, self._model, self._labels, self._kept = call, model, labels, kept

    def count(self, results: Iterable[Result], *, are_own_labels: bool = True) -> None:
        """Count each result under its best label. An image that failed is not counted."""
        add, name, version = self._call.front.metrics.labels.add, self._model.name, self._model.version
        for result in results:
            if not isinstance(result, Answer):
                continue
            if isinstance(outcome := result.outcome, tuple):
                label = self._labels[outcome[0][0]] if outcome[0] else NONE_OF_THESE
            elif isinstance(outcome, list):
                label = self._labels[self._class_at(outcome.index(max(outcome)))]
            else:
                label = self._labels[int(self._raw_scores(result).argmax())]
            add(name, version, label, is_own=are_own_labels)

    async def log(self, files: Sequence[Upload | Tensor], results: Iterable[tuple[int, Mapping[str, Any]]]) -> None:
        """Queue a line of the prediction log for each result that is no error.

        Each result is as `/v1/classify` gives it, and comes with the place of its file in `files`.
        """
        call, log = self._call, self._call.front.prediction_log
        assert log is not None
        bodies = [file.data if isinstance(file, ImageFile | Tensor) else b"" for file in files]
        digests = await parsed(sum(map(len, bodies)), lambda: [hashlib.sha256(each).hexdigest() for each in bodies])
        shared = {
            "time": datetime.now(UTC),
            "request_id": call.id,
            "key": call.key.name,
            "model": self._model.name,
            "version": self._model.version,
        }
        for place, result in results:
            if "error" in result:
                continue
            line: dict[str, Any] = {**shared, "sha256": digests[place], **result}
            if scores := line.pop("scores", None):
                places = heapq.nlargest(_BEST_OF_SCORES, range(len(scores)), key=scores.__getitem__)
                line["predictions"] = [self._prediction(self._class_at(each), scores[each]) for each in places]
            line["predictions"] = line["predictions"][:MOST_LOGGED_PREDICTIONS]
            log.append(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))

    async def log_raw(self, files: Sequence[Upload | Tensor], answers: Sequence[Answer]) -> None:
        """Queue the log's lines for a request of the Open Inference Protocol, whose scores have no activation."""
        await self.log(files, enumerate(map(self._raw_result, answers)))

    def _raw_result(self, answer: Answer) -> dict[str, Any]:
        predictions = list(map(self._prediction, *best(self._raw_scores(answer), _BEST_OF_SCORES)))
        where = {"name": None, "device": answer.device, "fallback": answer.fallback}
        return {**where, "predictions": predictions, "raw": True}

    def _raw_scores(self, answer: Answer) -> np.ndarray:
        assert isinstance(answer.outcome, bytes)
        return np.frombuffer(answer.outcome, "<f4")[: len(self._labels)]

    def _class_at(self, place: int) -> int:
        return self._kept[place] if self._kept else place

    def _prediction(self, index: int, score: float) -> dict[str, Any]:
        return {"index": index, "label": self._labels[index], "score": score}
