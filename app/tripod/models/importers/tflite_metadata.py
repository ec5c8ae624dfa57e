"""The labels and the preprocessing that a TensorFlow Lite file gives, in its metadata and its appended files."""

import ast
import json
import struct
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from tripod.models.importers.hints import Hints, hinted, metadata_hints, unread_metadata
from tripod.models.labels import parse_labels
from tripod.text import decode_text
from tripod_backends import UnsupportedModel

# The places of fields in their tables. The library that has the schema is no longer kept.
_MODEL_BUFFERS, _MODEL_METADATA, _NAME, _ENTRY_BUFFER, _BUFFER_DATA = 4, 6, 0, 1, 0
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_UNIT_KIND, _UNIT_OPTIONS, _MEAN, _STD, _THRESHOLD, _FILE_KIND = 0, 1, 0, 1, 0, 2
_NORMALISATION, _CALIBRATION, _THRESHOLDING, _AXIS_LABELS = 1, 2, 3, 2
# As the Task Library feeds a model that has a normalisation.
_TASK_LIBRARY = {"resize": "squash", "interpolation": "bilinear", "channel_order": "rgb", "range": (0, 255)}
_MOST_APPENDED_BYTES = 64 << 20


@dataclass(slots=True)
class Metadata:
    """What a TensorFlow Lite file says about its model.

    `labels` is keyed by the output's position, and `notes` name what Tripod does not use.
    """

    hints: Hints = field(default_factory=list)
    labels: dict[int, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_metadata(path: Path) -> Metadata:
    try:
        return _read(path)
    except (struct.error, IndexError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UnsupportedModel(f"its metadata is damaged ({error!r}); copy it again, or write that again") from error


def _read(path: Path) -> Metadata:
    found, appended = Metadata(), _appended(path)
    # Ultralytics appends its description as metadata.json. It used to print it, and call that a label file.
    described = {name: values for name, data in appended.items() if (values := _ultralytics_description(data))}
    for values in described.values():
        found.hints += metadata_hints(values)
        found.notes += unread_metadata(values)
    unread = appended.keys() - described.keys()
    for graph in _described_graphs(path.read_bytes())[:1]:
        for tensor in _tables(graph, _INPUTS)[:1]:
            if options := _options(tensor, _NORMALISATION):
                mean, std = _floats(options, _MEAN), _floats(options, _STD)
                found.hints.append(("graph", {**_TASK_LIBRARY, "mean": mean, "std": std}))
        for place, tensor in enumerate(_tables(graph, _OUTPUTS)):
            found.notes += _unused_steps(tensor)
            kinds = {_bytes(each, _NAME).decode(): _number(each, _FILE_KIND) for each in _tables(tensor, _FILES)}
            unread -= kinds.keys()
            # Any further label files are translations of the first.
            for name in [name for name, kind in kinds.items() if kind == _AXIS_LABELS and name not in described][:1]:
                text = decode_text(appended[name], f"the label file in {path}", found.notes)
                found.labels[place] = parse_labels(text, 0)
    if unread and not (found.labels or hinted(found.hints, "labels")[0]):
        found.notes.append(
            f"its metadata does not say what the appended {', '.join(sorted(unread))} is for, so that was not read; "
            "if it holds labels, unzip the model and give it with --labels"
        )
    return found


def _appended(path: Path) -> dict[str, bytes]:
    """Returns the files that follow the model as a zip archive, by name."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        if sum(each.file_size for each in archive.infolist()) > _MOST_APPENDED_BYTES:
            raise UnsupportedModel(
                f"the files appended to it hold over {_MOST_APPENDED_BYTES >> 20} MiB; write its metadata without them"
            )
        return {name: archive.read(name) for name in archive.namelist()}


def _ultralytics_description(data: bytes) -> dict[str, Any] | None:
    for parse in (json.loads, ast.literal_eval) if data.lstrip().startswith(b"{") else ():
        with suppress(ValueError, SyntaxError, RecursionError):
            values = parse(decode_text(data, "its appended metadata"))
            return values if isinstance(values, dict) and isinstance(values.get("names"), dict | list) else None
    return None


def _described_graphs(data: bytes) -> list[Any]:
    model = _root(data)
    for entry in _tables(model, _MODEL_METADATA):
        if _bytes(entry, _NAME) == b"TFLITE_METADATA":
            buffer = _tables(model, _MODEL_BUFFERS)[_number(entry, _ENTRY_BUFFER, number_types.Uint32Flags)]
            return _tables(_root(_bytes(buffer, _BUFFER_DATA)), _SUBGRAPHS)
    return []


def _options(tensor: Any, kind: int) -> Any:
    """Returns the options of a tensor's processing step of one kind, or None if it has no such step."""
    units = [unit for unit in _tables(tensor, _PROCESS_UNITS) if _number(unit, _UNIT_KIND) == kind]
    return next((Table(unit.Bytes, unit.Indirect(unit.Pos + _offset(unit, _UNIT_OPTIONS))) for unit in units), None)


def _unused_steps(output: Any) -> list[str]:
    notes = []
    if _options(output, _CALIBRATION):
        notes.append("its metadata has a score calibration, which is not applied; the scores are the model's own")
    if options := _options(output, _THRESHOLDING):
        least = options.GetSlot(4 + 2 * _THRESHOLD, 0.0, number_types.Float32Flags)
        notes.append(f"its metadata has a score threshold, which is not applied; for that, set min_score = {least:g}")
    return notes


def _root(data: bytes) -> Any:
    return Table(data, struct.unpack_from("<I", data)[0])


def _offset(table: Any, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _tables(table: Any, field: int) -> list[Any]:
    if not (at := _offset(table, field)):
        return []
    return [Table(table.Bytes, table.Indirect(table.Vector(at) + 4 * i)) for i in range(table.VectorLen(at))]


def _number(table: Any, field: int, kind: Any = number_types.Uint8Flags) -> int:
    return int(table.GetSlot(4 + 2 * field, 0, kind))


def _bytes(table: Any, field: int) -> bytes:
    return bytes(table.String(table.Pos + at)) if (at := _offset(table, field)) else b""


def _floats(table: Any, field: int) -> tuple[float, ...]:
    values = table.GetVectorAsNumpy(number_types.Float32Flags, _offset(table, field))
    return tuple(round(float(each), 5) for each in values)
