"""Lets `tripod teach` and `tripod quantize` replace the files that they wrote before, and nothing else.

Each model that they write records a checksum of itself and of every setting written beside it. Running the command
again can then tell the user's changes from its own work, and keep them.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import onnx
import tomlkit
from google.protobuf.message import DecodeError

from tripod.errors import UserError
from tripod.models.recipe import PREPROCESSING
from tripod.models.settings_file import write_settings
from tripod.text import read_text, read_toml

log = logging.getLogger(__name__)

Command = Literal["teach", "quantize"]
Checksums = Mapping[str, str]

_GENERATED_KEYS = (
    *("layout", "size", *PREPROCESSING, "pad_colour", "reduced_decode"),
    *("embedding", "activation", "label_offset", "labels"),
)
_EMBEDDING = re.compile(r"embedding_*")


def check_replaceable(output: Path, command: Command) -> Checksums:
    """Raises `UserError` if the output exists and this command did not write it.

    Returns the checksums of the settings that the command wrote last time.
    """
    beside = output.with_suffix(".toml")
    settings = read_toml(beside) if beside.exists() else {}
    model = _graph_in(output, command) if output.exists() and output.stat().st_size else None
    records = {each.key: each.value for each in model.metadata_props} if model else {}
    # Quantising a taught model carries the record of the teaching along.
    recorded = next((each for each in ("quantize", "teach") if f"tripod.{each}" in records), None)
    if recorded == command:
        with suppress(ValueError, LookupError, TypeError):
            record = json.loads(records[f"tripod.{command}"])
            if record["sha256"] == _digest(output, record["bytes"]):
                return dict(record["settings"])
        raise UserError(
            f"{output} has been changed since tripod {command} wrote it; move it away, or give -o another name"
        )
    if model and (recorded or _unrecorded_author(model, settings)) != command:
        raise _foreign(output, command)
    if not model and beside.exists() and beside.stat().st_size and _author_of(settings) != command:
        raise _foreign(beside, command)
    # With no record, any value may be the user's, except the one `min_score` that has ever been taught.
    return dict.fromkeys(_GENERATED_KEYS, "unknown") | {"min_score": _checksum(0.5)}


def write_record_and_settings(
    output: Path, command: Command, values: Mapping[str, Any], *, new_model: Path, new_settings: Path
) -> None:
    """Adds the checksum record to a new model, and writes new settings that keep the user's own changes.

    `new_model` and `new_settings` are the files that are about to replace `output` and its settings.
    """
    before, beside = check_replaceable(output, command), output.with_suffix(".toml")
    now = {key: _checksum(value) for key, value in values.items()}
    document = tomlkit.parse(read_text(beside) if beside.exists() else "")
    to_write, kept, outdated = dict(values), [], {}
    for spelling, value in document.unwrap().items():
        key, current = spelling.replace("-", "_"), _checksum(value)
        if current == now.get(key):
            del to_write[key]
        elif before.get(key) == now.get(key):
            to_write.pop(key, None)
            kept.append(key)
        else:
            item: Any = document.item(spelling)
            if current != before.get(key) or "#" in item.as_string() + item.trivia.comment:
                outdated[key] = f"{spelling} = {item.as_string()} {item.trivia.comment}".rstrip()
            del document[spelling]
    new_settings.write_text(tomlkit.dumps(document), encoding="utf-8")
    write_settings(new_settings, to_write)
    if kept:
        log.warning("%s keeps your own %s; check that the new model still needs that", beside, ", ".join(kept))
    if outdated:
        lines = [
            f"These did not suit the model that tripod {command} wrote:",
            *"\n".join(outdated.values()).split("\n"),
        ]
        with new_settings.open("a", encoding="utf-8") as file:
            file.writelines(["\n", *(f"# {line}\n" for line in lines)])
        log.warning(
            "In %s, the earlier %s did not suit the new model, and is now a comment", beside, ", ".join(outdated)
        )
    size_bytes = new_model.stat().st_size
    written = {"bytes": size_bytes, "sha256": _digest(new_model, size_bytes), "settings": now}
    record = onnx.StringStringEntryProto(key=f"tripod.{command}", value=json.dumps(written))
    with new_model.open("ab") as model_file:  # Protobuf reads two messages in a row as one.
        model_file.write(onnx.ModelProto(metadata_props=[record]).SerializeToString())


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def _digest(path: Path, size_bytes: int) -> str:
    """Returns the SHA-256 of a file's first `size_bytes`, which are the model without its checksum record."""
    with path.open("rb") as file:
        return hashlib.sha256(file.read(min(size_bytes, path.stat().st_size))).hexdigest()


def _graph_in(path: Path, command: Command) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError):
        raise _foreign(path, command) from None


def _unrecorded_author(model: onnx.ModelProto, settings: Mapping[str, Any]) -> Command | None:
    """Returns the command that wrote a model with no checksum record, as earlier releases did, or None.

    The names in the graph and the settings beside it give the command away.
    """
    if model.producer_name == "onnx.quantize":  # So is a model that was taught on a quantised backbone.
        return _author_of(settings)
    joins = (node for node in model.graph.node if node.op_type == "Concat" and _EMBEDDING.fullmatch(node.output[0]))
    return "teach" if any(node.input[0].startswith("tripod::") for node in joins) else None


def _author_of(settings: Mapping[str, Any]) -> Command | None:
    if not {"layout", "size", *PREPROCESSING} <= settings.keys():
        return None
    if _EMBEDDING.fullmatch(str(settings.get("embedding"))):
        return "teach"
    return "quantize" if {"activation", "label_offset"} <= settings.keys() else None


def _foreign(path: Path, command: Command) -> UserError:
    return UserError(f"{path} exists, and tripod {command} did not write it; move it away, or give -o another name")
