"""Reads an ONNX file, with external data taken only from inside its own folder."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from tripod.errors import UserError

if TYPE_CHECKING:
    import onnx

_LOCATION_KEY = b"\n\x08location\x12"
_PIECE_BYTES = 16 << 20


def external_files(path: Path) -> list[Path]:
    # Most files have none, and looking for the key is far quicker than importing onnx and parsing them.
    if not _has_location_key(path):
        return []
    return sorted({_inside(path, place["location"]) for _, place in _external(_parse(path))})


def _has_location_key(path: Path) -> bool:
    # The file is not mapped into memory: if it were overwritten meanwhile, this process would die of SIGBUS.
    with path.open("rb") as file:
        while len(piece := file.read(_PIECE_BYTES)) == _PIECE_BYTES and _LOCATION_KEY not in piece:
            file.seek(-len(_LOCATION_KEY), os.SEEK_CUR)
    return _LOCATION_KEY in piece


def read_onnx(path: Path) -> "onnx.ModelProto":
    model = _parse(path)
    for tensor, place in _external(model):
        data_path, length = _inside(path, place["location"]), int(place.get("length", -1))
        with data_path.open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            tensor.raw_data = file.read(length)
        if len(tensor.raw_data) < length:
            raise UserError(f"{data_path} is truncated; download or copy it again")
        tensor.ClearField("data_location")
        del tensor.external_data[:]
    return model


def _parse(path: Path) -> "onnx.ModelProto":
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise UserError(f"{path} is truncated or damaged; download or copy it again") from error
    if not model.graph.node or not model.opset_import:
        raise UserError(f"{path} is incomplete, or is not an ONNX model; download or copy it again")
    return model


def _external(model: "onnx.ModelProto") -> Iterator[tuple["onnx.TensorProto", dict[str, str]]]:
    for tensor in _tensors(model):
        if tensor.data_location == tensor.EXTERNAL:
            yield tensor, {"location": "", **{entry.key: entry.value for entry in tensor.external_data}}


def _tensors(message: Any) -> Iterator["onnx.TensorProto"]:
    """Yield every tensor in an ONNX message, including those in attributes, subgraphs, functions and sparse tensors."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(part)


def _inside(model_path: Path, location: str) -> Path:
    path = model_path.parent / location
    # The hub's cache links each of a model's files into one folder of blobs.
    within = path.resolve().is_relative_to(model_path.parent.resolve()) or (
        path.is_symlink() and path.resolve().parent == model_path.resolve().parent
    )
    if not within or ".." in PurePosixPath(location).parts:
        raise UserError(
            f"{model_path} keeps weights in {location!r}, outside its own folder; save it again with its data beside it"
        )
    if not path.is_file():
        raise UserError(f"{model_path} keeps its weights in {location!r}, which is missing; copy that file beside it")
    return path
