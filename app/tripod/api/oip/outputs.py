"""An answer's tensors, as binary data or as JSON. They are built an image at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from tripod.api import answers
from tripod.api.oip.interface import Interface
from tripod.api.oip.tensors import LENGTH, Asked, Wanted
from tripod.inference.request import Answer
from tripod.models.triton import DATATYPES
from tripod.worker.scores import best

_DTYPES = {datatype: np.dtype(name) for name, datatype in DATATYPES.items()}


def held_bytes(interface: Interface, asked: Asked) -> int:
    """Every output comes from the worker as float32, whatever is made of it. Raises if the answer is over its limit."""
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


def described(interface: Interface, wanted: Wanted, images: int) -> dict[str, Any]:
    return {
        "name": wanted.name,
        "datatype": "BYTES" if wanted.classes else wanted.output.datatype,
        "shape": interface.shape(wanted.output, images, wanted.classes),
    }


def rows(wanted: Wanted, found: Sequence[Answer]) -> Iterator[bytes]:
    """Each image's part of the tensor: binary, or JSON values without their brackets."""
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
