"""The Open Inference Protocol's answers: JSON, then any binary tensor. They are built an image at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from starlette.responses import Response

from tripod.api import answers
from tripod.api.intake import device_headers
from tripod.api.tensors import JSON_LENGTH, LENGTH, Asked
from tripod.devices.routes import ServedModel
from tripod.inference.request import Answer
from tripod.models.prepare import Prepared
from tripod.worker.scores import best


def held_bytes(prepared: Prepared, asked: Asked) -> int:
    """The scores come from the worker as float32, whatever is made of them."""
    raw_bytes = 4 * len(asked.images) * prepared.classes
    rendered_bytes = answers.held_bytes(len(asked.images), prepared.classes, asked.classes)
    return raw_bytes + rendered_bytes * (bool(asked.classes) or not asked.binary)


async def respond(model: ServedModel, version: str, asked: Asked, found: Sequence[Answer], seconds: float) -> Response:
    prepared, headers = model.prepared, device_headers(found)
    rows = (_row(answer.outcome, asked, prepared.labels) for answer in found if isinstance(answer.outcome, bytes))
    output: dict[str, Any] = {
        "name": prepared.facts.output_name,
        "datatype": "BYTES" if asked.classes else "FP32",
        "shape": [len(found), min(asked.classes, prepared.classes) or prepared.classes],
    }
    body = {
        **({} if asked.id is None else {"id": asked.id}),
        "model_name": model.name,
        "model_version": version,
        "parameters": {"device": headers["Tripod-Device"], "fallback": any(answer.fallback for answer in found)},
        "outputs": [output],
    }
    if asked.binary:
        parts, media_type = await answers.built(rows), "application/octet-stream"
        output["parameters"] = {"binary_data_size": sum(map(len, parts))}
        parts.appendleft(orjson.dumps(body))
        headers[JSON_LENGTH] = str(len(parts[0]))
    else:
        output["data"] = [answers.ITEMS]
        parts, media_type = await answers.built(answers.around(body, rows)), "application/json"
    if sum(map(len, parts)) > answers.SMALL_BYTES:
        return answers.PacedResponse(parts, media_type, seconds, headers)
    return Response(b"".join(parts), headers=headers, media_type=media_type)


def _row(raw: bytes, asked: Asked, labels: Sequence[str]) -> bytes:
    """One image's part of the tensor: binary, or JSON values without their brackets."""
    scores = np.frombuffer(raw, "<f4")
    if not asked.classes:
        return raw if asked.binary else orjson.dumps(scores, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    pairs = zip(*best(scores, asked.classes), strict=True)
    texts = [f"{score:.6f}:{index}:{labels[index]}" for index, score in pairs]
    if asked.binary:
        return b"".join(LENGTH.pack(len(text)) + text for text in map(str.encode, texts))
    return orjson.dumps(texts)[1:-1]
