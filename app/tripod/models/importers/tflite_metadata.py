"""The labels and the normalisation that a TensorFlow Lite file's metadata gives."""

import struct
import zipfile
from pathlib import Path
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from tripod.models.labels import parse_labels
from tripod.text import decode_text
from tripod_backends import UnsupportedModel

# The places of fields in their tables. The library that has the schema is no longer kept.
_MODEL_BUFFERS, _MODEL_METADATA, _NAME, _ENTRY_BUFFER, _BUFFER_DATA = 4, 6, 0, 1, 0
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_UNIT_KIND, _UNIT_OPTIONS, _MEAN, _STD, _FILE_KIND = 0, 1, 0, 1, 2
_NORMALISATION, _AXIS_LABELS = 1, 2


def settings(path: Path, *, takes_pixels: bool) -> dict[str, Any]:
    """A uint8 input `takes_pixels` as they are; its normalisation only says what they stand for."""
    try:
        return _settings(path, takes_pixels)
    except (struct.error, IndexError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise UnsupportedModel(f"its metadata is damaged ({error!r}); copy it again, or write that again") from error


def _settings(path: Path, takes_pixels: bool) -> dict[str, Any]:
    model, values = _root(path.read_bytes()), dict[str, Any]()
    entries = [each for each in _tables(model, _MODEL_METADATA) if _bytes(each, _NAME) == b"TFLITE_METADATA"]
    if not entries:
        return values
    buffer = _tables(model, _MODEL_BUFFERS)[_number(entries[0], _ENTRY_BUFFER, number_types.Uint32Flags)]
    for graph in _tables(_root(_bytes(buffer, _BUFFER_DATA)), _SUBGRAPHS)[:1]:
        for unit in (unit for tensor in _tables(graph, _INPUTS)[:1] for unit in _tables(tensor, _PROCESS_UNITS)):
            if _number(unit, _UNIT_KIND, number_types.Uint8Flags) == _NORMALISATION:
                options = Table(unit.Bytes, unit.Indirect(unit.Pos + _offset(unit, _UNIT_OPTIONS)))
                scaling = {} if takes_pixels else {"mean": _floats(options, _MEAN), "std": _floats(options, _STD)}
                # As the Task Library feeds such a model.
                values |= {"resize": "squash", "interpolation": "bilinear", "channel_order": "rgb", "range": (0, 255)}
                values |= scaling
        files = [file for tensor in _tables(graph, _OUTPUTS)[:1] for file in _tables(tensor, _FILES)]
        for file in [each for each in files if _number(each, _FILE_KIND, number_types.Int8Flags) == _AXIS_LABELS][:1]:
            with zipfile.ZipFile(path) as archive:  # The files are appended to the model as an archive.
                text = decode_text(archive.read(_bytes(file, _NAME).decode()), f"the label file in {path}")
            values["labels"] = parse_labels(text, 0)
    return values


def _root(data: bytes) -> Any:
    return Table(data, struct.unpack_from("<I", data)[0])


def _offset(table: Any, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _tables(table: Any, field: int) -> list[Any]:
    if not (at := _offset(table, field)):
        return []
    return [Table(table.Bytes, table.Indirect(table.Vector(at) + 4 * i)) for i in range(table.VectorLen(at))]


def _number(table: Any, field: int, kind: Any) -> int:
    return int(table.GetSlot(4 + 2 * field, 0, kind))


def _bytes(table: Any, field: int) -> bytes:
    return bytes(table.String(table.Pos + at)) if (at := _offset(table, field)) else b""


def _floats(table: Any, field: int) -> tuple[float, ...]:
    values = table.GetVectorAsNumpy(number_types.Float32Flags, _offset(table, field))
    return tuple(round(float(each), 5) for each in values)
