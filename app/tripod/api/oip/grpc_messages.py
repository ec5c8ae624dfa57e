"""Converts gRPC's inference messages to and from the types that the REST routes use too."""

from typing import Any

import numpy as np

from tripod.api import answers
from tripod.api.oip import outputs, tensors
from tripod.api.oip.interface import Interface
from tripod.api.oip.service import Inferred
from tripod.api.oip.tensors import ParsedRequest, RequestedOutput
from tripod.api.uploads import check_count
from tripod.errors import RequestError
from tripod.inference.request import ImageFile
from tripod.protos import message

_RAW_CONTENTS = 7 << 3 | 2
_MOST_FIELDS = 100
_CONTENTS = {"FP32": "fp32_contents", "FP64": "fp64_contents", "UINT8": "uint_contents"}


def _bad(detail: str) -> RequestError:
    return RequestError("bad_request", detail)


def _value(parameters: Any, name: str) -> Any:
    kind = parameters[name].WhichOneof("choice") if name in parameters else None
    return getattr(parameters[name], kind) if kind else None


def split(data: bytes) -> tuple[bytes, list[memoryview]]:
    """Split a serialised request from the raw tensor that ends it, which protobuf would otherwise copy twice.

    Each field of the message is a byte for its number, its length as a varint, and that many bytes.
    """
    end = 0
    for _ in range(_MOST_FIELDS):
        field, start, size = end, end + 1, 0
        for shift, byte in enumerate(data[start : start + 5]):
            size, start = size | (byte & 0x7F) << 7 * shift, start + 1
            if byte < 0x80:
                break
        else:
            break
        if (end := start + size) > len(data) or data[field] & 0x87 != 2:
            break
        if end == len(data) and data[field] == _RAW_CONTENTS:
            return data[:field], [memoryview(data)[start:]]
    return data, []


def parse(request: Any, last: list[memoryview], interface: Interface, max_images: int) -> ParsedRequest:
    if len(request.inputs) != 1 or len(request.raw_input_contents) + len(last) > 1:
        raise _bad(f"the request has {len(request.inputs)} inputs; send one, {interface.input_names[0]!r}")
    if len(request.outputs) > tensors.MOST_OUTPUTS:
        raise _bad(f"the request names {len(request.outputs)} outputs; name at most {tensors.MOST_OUTPUTS}")
    given = request.inputs[0]
    if any("shared_memory_region" in each.parameters for each in (given, *request.outputs)):
        raise _bad("Tripod has no shared memory; send the data in the request")
    if len(given.shape) > 8 or min(given.shape, default=0) < 0:
        raise _bad(f"the input's shape is {given.shape[:9]}; send {list(interface.input_shape)}, with a number for -1")
    raw = next(iter(last or request.raw_input_contents), None)
    tensor = tensors.Input.model_construct(
        name=given.name[:200], shape=list(given.shape), datatype=given.datatype, data=None, parameters=None
    )
    wanted = [_wanted(each, interface) for each in request.outputs] or tensors.every_output(interface, binary=True)
    device = _value(request.parameters, "device")
    if raw is None and given.datatype == "BYTES":
        check_count(len(files := given.contents.bytes_contents), max_images)
        if len(files) != np.prod(tensor.shape) or not files:
            raise _bad(f"shape {tensor.shape} must count the image files in the input, and at least one")
        return ParsedRequest(
            images=[*map(ImageFile, files)], outputs=wanted, id=request.id, device=device and str(device)
        )
    if raw is None:
        tensor.data = np.asarray(getattr(given.contents, _CONTENTS.get(given.datatype, "fp32_contents")))
    images = tensors.images(tensor, raw, interface, max_images)
    return ParsedRequest(images=images, outputs=wanted, id=request.id, device=device and str(device))


def _wanted(output: Any, interface: Interface) -> RequestedOutput:
    classes = _value(output.parameters, "classification") or 0
    if not isinstance(classes, int) or classes < 0:
        raise _bad("classification must be a whole number; give how many classes you want")
    return RequestedOutput(name=output.name, output=interface.output(output.name), classes=classes, binary=True)


async def response(done: Inferred) -> Any:
    answer = message("inference.InferResponse")(
        model_name=done.model.name, model_version=done.model.version, id=done.asked.id
    )
    parameters = done.parameters
    answer.parameters["device"].string_param = parameters["device"]
    answer.parameters["fallback"].bool_param = parameters["fallback"]
    for wanted in done.asked.outputs:
        answer.outputs.add(**outputs.described(done.interface, wanted, len(done.found)))
        answer.raw_output_contents.append(b"".join(await answers.built(outputs.rows(wanted, done.found))))
    return answer
