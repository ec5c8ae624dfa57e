"""Parses an inference request's input tensor, and REST bodies, which are JSON followed by any binary data."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tripod.api.oip.interface import Interface, Output
from tripod.api.uploads import check_count, from_base64
from tripod.errors import RequestError
from tripod.inference.request import ImageFile, Tensor, Upload
from tripod_backends.toolkit import brief

JSON_LENGTH = "Inference-Header-Content-Length"
LENGTH = struct.Struct("<I")
MOST_OUTPUTS = 64
_NUMBERS = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "UINT8": "u1"}
# Parsed JSON takes many times the memory of its text, and holds the interpreter meanwhile.
_MOST_JSON_VALUES = 4_000_000

Data = bytes | memoryview
Count = Annotated[int, Field(ge=0, lt=1 << 40)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _InputParameters(_Strict):
    binary_data_size: Count | None = None


class Input(_Strict):
    name: str
    shape: Annotated[list[Count], Field(max_length=8)]
    datatype: str
    data: Any = None
    parameters: _InputParameters | None = None


class _OutputParameters(_Strict):
    binary_data: bool | None = None
    classification: Count = 0


class _Output(_Strict):
    name: str
    parameters: _OutputParameters | None = None


class _Parameters(_Strict):
    binary_data_output: bool = False
    device: str | None = None


class InferRequest(_Strict):
    id: str | None = None
    inputs: Annotated[list[Input], Field(min_length=1, max_length=1)]
    outputs: Annotated[list[_Output], Field(max_length=MOST_OUTPUTS)] | None = None
    parameters: _Parameters | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestedOutput:
    """An output that a request asks for, the name that it used, and how the output is to be encoded."""

    name: str
    output: Output
    classes: int = 0
    binary: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class ParsedRequest:
    """An inference request from REST or gRPC: its images, and the outputs that it asks for."""

    images: Sequence[Upload | Tensor]
    outputs: Sequence[RequestedOutput]
    id: str | None = None
    device: str | None = None


def _bad(detail: str) -> RequestError:
    return RequestError("bad_request", detail)


def every_output(interface: Interface, *, binary: bool) -> list[RequestedOutput]:
    return [RequestedOutput(name=each.names[0], output=each, binary=binary) for each in interface.outputs]


def parse(
    body: bytes, json_length: str | None, device: str | None, interface: Interface, max_images: int
) -> ParsedRequest:
    image = interface.image
    if json_length is not None and not (
        json_length.isdecimal() and len(json_length) < 20 and int(json_length) <= len(body)
    ):
        raise _bad(f"Inference-Header-Content-Length must be the JSON's length, at most {len(body)}")
    end = len(body) if json_length is None else int(json_length)
    if json_length is not None and end == 0:
        bare = Input(name=image.name, shape=list(image.shape(1)), datatype=interface.input_datatype)
        outputs = every_output(interface, binary=True)
        return ParsedRequest(images=_tensors(bare, body, interface, max_images), outputs=outputs, device=device)
    request = _request(body[:end])
    (tensor,) = request.inputs
    size_bytes = tensor.parameters.binary_data_size if tensor.parameters else None
    if len(body) - end != (size_bytes or 0):
        raise _bad(f"binary_data_size is {size_bytes} but {len(body) - end} bytes follow the JSON; make them agree")
    if (size_bytes is None) == (tensor.data is None):
        raise _bad("give the input either data or parameters.binary_data_size")
    raw = None if size_bytes is None else memoryview(body)[end:]
    general = request.parameters or _Parameters()
    outputs = [_wanted(each, interface, general) for each in request.outputs or ()]
    return ParsedRequest(
        images=images(tensor, raw, interface, max_images),
        outputs=outputs or every_output(interface, binary=general.binary_data_output),
        id=request.id,
        device=general.device or device,
    )


def _wanted(output: _Output, interface: Interface, general: _Parameters) -> RequestedOutput:
    own = output.parameters or _OutputParameters()
    binary = general.binary_data_output if own.binary_data is None else own.binary_data
    return RequestedOutput(
        name=output.name, output=interface.output(output.name), classes=own.classification, binary=binary
    )


def images(tensor: Input, raw: Data | None, interface: Interface, max_images: int) -> Sequence[Upload | Tensor]:
    if tensor.datatype == "BYTES":
        return _files(tensor, raw, max_images)
    return _tensors(tensor, raw, interface, max_images)


def _request(text: bytes) -> InferRequest:
    if text.count(b",") + 2 * (text.count(b"[") + text.count(b"{")) > _MOST_JSON_VALUES:
        raise RequestError(
            "too_large", f"the JSON holds over {_MOST_JSON_VALUES} values; send the tensor as binary data"
        )
    try:
        return InferRequest.model_validate(orjson.loads(text))
    except orjson.JSONDecodeError as error:
        raise _bad(f"the body is not valid JSON ({error}); binary data needs Inference-Header-Content-Length") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise _bad(f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}; see /docs") from None


def _files(tensor: Input, raw: Data | None, max_images: int) -> list[Upload]:
    count = math.prod(tensor.shape)
    check_count(count, max_images)
    files: list[Upload] = []
    if raw is None:
        texts = [each[0] if isinstance(each, list) and len(each) == 1 else each for each in _list(tensor.data)]
        if len(texts) == count and all(isinstance(text, str) for text in texts):
            files = [from_base64(text.encode()) for text in texts]
    else:
        position = 0
        while position + LENGTH.size <= len(raw) and len(files) < count:
            start = position + LENGTH.size
            position = start + LENGTH.unpack_from(raw, position)[0]
            files.append(ImageFile(bytes(raw[start:position])))
        if position != len(raw):
            raise _bad("the BYTES data does not match its shape and length prefixes; give each file a 4-byte length")
    if len(files) != count or not count:
        raise _bad(f"shape {tensor.shape} must count the image files in the input, base64 in JSON, and at least one")
    return files


def _list(data: Any) -> Any:
    if not isinstance(data, list | np.ndarray):
        raise _bad("the input's data must be a list")
    return data


def _tensors(tensor: Input, raw: Data | None, interface: Interface, max_images: int) -> list[Tensor]:
    image = interface.image
    if tensor.name not in interface.input_names:
        raise _bad(f"the model has no input {tensor.name[:100]!r}; its input is {interface.input_names[0]!r}")
    if tensor.datatype not in _NUMBERS or (tensor.datatype == "UINT8") != (image.dtype == "uint8"):
        raise _bad(f"the input is {tensor.datatype[:20]}; send {interface.input_datatype}, or image files as BYTES")
    one, declared = list(image.shape(1)[1:]), [size for size in interface.input_shape if size != -1]
    is_usual = any(each in (tensor.shape, tensor.shape[1:]) for each in (one, declared))
    if 0 in tensor.shape or not (is_usual or interface.allows(tensor.shape)):
        raise _bad(f"the input's shape is {tensor.shape}; send {list(interface.shown_input_shape)} ({image.layout})")
    one, other_shape = (one, None) if is_usual else (tensor.shape[-3:], tuple(tensor.shape[-3:]))
    count = math.prod(tensor.shape) // math.prod(one)
    check_count(count, max_images)
    try:
        with np.errstate(all="ignore"):
            # With the type left to numpy, one long string would make every element that long.
            values = (
                np.array(_list(tensor.data), np.float32)
                if raw is None
                else np.frombuffer(raw, _NUMBERS[tensor.datatype])
            )
            rows = values.astype(np.float32, copy=False).reshape(count, math.prod(one))
    except (ValueError, TypeError) as error:
        raise _bad(
            f"the input must hold {math.prod(tensor.shape)} {tensor.datatype} values ({brief(error, 160)})"
        ) from None
    if not np.isfinite(rows).all():
        raise _bad("the input holds NaN or infinite values; check its preprocessing")
    if tensor.datatype == "UINT8" and raw is None and not np.array_equal(rows, rows.clip(0, 255).round()):
        raise _bad("UINT8 values must be whole numbers from 0 to 255")
    if raw is not None and tensor.datatype == "FP32":  # As it came, with no copy.
        view, size_bytes = memoryview(raw), rows[0].nbytes
        return [Tensor(view[start : start + size_bytes], other_shape) for start in range(0, len(view), size_bytes)]
    return [Tensor(row.tobytes(), other_shape) for row in rows]
