"""Encodes a response's tensors as binary data or as JSON, one image at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from tripod.api import answers
from tripod.api.oip.interface import Interface
from tripod.api.oip.tensors import LENGTH, ParsedRequest, RequestedOutput
from tripod.inference.request import Answer
from tripod.models.triton import DATATYPES
from tripod.worker.scores import best

_DTYPES = {datatype: np.dtype(name) for name, datatype in DATATYPES.items()}


def held_bytes(interface: Interface, asked: ParsedRequest) -> int:
    """Estimate the memory that a response takes. Raises `RequestError` if it would be over its limit.

    The worker sends every output as float32, whichever outputs and types the request asks for.
    """
    images = len(asked.images)
    raw_bytes = 4 * images * sum(each.size for each in interface.outputs)
    answers.held_bytes(images, raw_bytes // 4 // images, 0)
    predictions = sum(min(each.classes, each.output.size) for each in asked.outputs)
    values = sum(each.output.size for each in asked.outputs if not each.classes)
    value_bytes = answers.held_bytes(images, values, 0)
    if all(each.binary or each.classes for each in asked.outputs):
        plain = (each.output for each in asked.outputs if not each.classes)
        value_bytes = images * sum(each.size * _DTYPES[each.datatype].itemsize for each in plain)
    return raw_bytes + value_bytes + (answers.held_bytes(images, predictions, predictions) if predictions else 0)


def described(interface: Interface, wanted: RequestedOutput, images: int) -> dict[str, Any]:
    return {
        "name": wanted.name,
        "datatype": "BYTES" if wanted.classes else wanted.output.datatype,
        "shape": interface.shape(wanted.output, images, wanted.classes),
    }


def rows(wanted: RequestedOutput, found: Sequence[Answer]) -> Iterator[bytes]:
    """Yield each image's part of an output tensor, as binary data or as JSON values without their brackets."""
    output, labels = wanted.output, wanted.output.labels
    for answer in found:
        assert isinstance(answer.outcome, bytes)
        values = np.frombuffer(answer.outcome, "<f4", output.size, 4 * output.start)
        if not wanted.classes:
            with np.errstate(over="ignore"):  # What FP16 cannot hold is infinite, as it is from an FP16 model.
                typed = values.astype(_DTYPES[output.datatype], copy=False)
            yield typed.tobytes() if wanted.binary else orjson.dumps(typed, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
            continue
        texts = [
            f"{score:.6f}:{index}:{labels[index]}" if index < len(labels) else f"{score:.6f}:{index}"
            for index, score in zip(*best(values, wanted.classes), strict=True)
        ]
        if wanted.binary:
            yield b"".join(LENGTH.pack(len(text)) + text for text in map(str.encode, texts))
        else:
            yield orjson.dumps(texts)[1:-1]
