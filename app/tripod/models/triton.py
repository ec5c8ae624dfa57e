"""Reads from Triton's config.pbtxt what the model's own file does not say."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tripod.errors import UserError
from tripod.models.metadata import ModelMetadata
from tripod.models.sources import GRAPHS
from tripod.text import read_text
from tripod_backends.toolkit import brief

CONFIG = "config.pbtxt"
TORCH_SCORES = "scores"
"""What an imported torch model calls its first output, when that one holds the scores."""
DATATYPES = {
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
}
"""The protocol's name for each of numpy's types."""
_FLOATS = ("FP16", "FP32", "FP64")
_USUAL_SIDE = 224
_MOST_BYTES = 1 << 20
# The parser can pass over an unknown list only if a colon comes before it, and Triton's own examples have none.
_LIST_WITHOUT_COLON = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*)|(?<=\w)(?=(?:\s|#.*\n)*+\[)""")


@dataclass(frozen=True, slots=True, kw_only=True)
class Declared:
    """An input or an output in config.pbtxt. `dims` leave the batch out, unless the model does not batch."""

    name: str
    dims: tuple[int, ...]
    data_type: str | None = None
    """The protocol's name for the type, such as FP32."""
    labels: str | None = None
    position: int = 0
    """Where an output stands in the tuple that a torch model returns."""

    @property
    def may_be_scores(self) -> bool:
        return sum(size > 1 for size in self.dims) <= 1 and (self.data_type or "FP32") in _FLOATS


def served_type(declared: Declared | None, own_dtype: str) -> str:
    """Returns the type in which a tensor is sent: the declared type, unless the model's values do not fit it."""
    own = DATATYPES[own_dtype]
    return declared.data_type if declared and declared.data_type in _FLOATS and own in _FLOATS else own


@dataclass(frozen=True, slots=True, kw_only=True)
class Signature:
    """The inputs and outputs that a model's Triton clients expect.

    `max_batch_size` is None where config.pbtxt leaves it to the server.
    """

    max_batch_size: int | None = None
    input: Declared | None = None
    outputs: tuple[Declared, ...] = ()
    layout: str | None = None

    def settings(self, source_format: str) -> dict[str, Any]:
        """Returns the model settings that the declarations imply. The first output with labels holds the scores."""
        values, names = self._image_settings(), tuple(each.name for each in self.outputs)
        if source_format == "onnx":
            if self.input:
                values["input"] = self.input.name
            if scores := [each for each in self.outputs if each.labels or len(names) == 1]:
                values["output"] = scores[0].name
            if len(names) != 1:
                values["keep_outputs"] = names or ("*",)
        elif source_format not in GRAPHS:
            if self.input and self.input.data_type == "UINT8":
                values["input_dtype"] = "uint8"
            likeliest = sorted(self.outputs, key=lambda each: (not each.may_be_scores, not each.labels, each.position))
            if likeliest and likeliest[0].position:
                values["output"] = torch_name(likeliest[0].position)
            if len(names) > 1:
                values["keep_outputs"] = tuple(torch_name(each.position) for each in self.outputs)
        elif len(names) > 1:
            values["keep_outputs"] = names
        return values

    def _image_settings(self) -> dict[str, Any]:
        if not self.input:
            return {}
        dims = self.input.dims[-3:]
        is_last = self.layout == "nhwc" if self.layout else dims[2] in (1, 3) and dims[0] not in (1, 3)
        channels, size = (dims[2], dims[:2]) if is_last else (dims[0], dims[1:])
        if min(size) < 1 and channels not in (1, 3):
            return {}
        values: dict[str, Any] = {"layout": "nhwc" if is_last else "nchw"}
        if max(size) > 0:
            values["size"] = tuple(side if side > 0 else _USUAL_SIDE for side in size)
        return values

    def takes_any_size(self, metadata: ModelMetadata, source_format: str) -> bool:
        """Returns whether the input's height or width is declared as -1, and the model's own file allows that."""
        dims = self.input.dims[-3:] if self.input else ()
        is_declared = -1 in (dims[1:] if metadata.layout == "nchw" else dims[:2])
        is_fixed = metadata.origins.get("size") == "graph" or bool(metadata.own_shape or metadata.word_logits)
        return is_declared and not is_fixed and source_format in ("onnx", "torchscript", "export")

    def declared_as(self, own_name: str, source_format: str) -> list[Declared]:
        """Returns the declarations of the output that the imported model calls `own_name`."""
        position = 0 if own_name == TORCH_SCORES else position_in(own_name)
        if source_format in GRAPHS or position is None:
            return [each for each in self.outputs if each.name == own_name]
        return [each for each in self.outputs if each.position == position]

    def labels(self, metadata: ModelMetadata, source_format: str) -> tuple[dict[str, list[str]], list[str]]:
        """Returns each output's labels, by the model's own name for the output, and notes for the operator.

        As in Triton, line N of a label file is the name of class N, and no other form is read.
        """
        sizes = {metadata.output_name: metadata.outputs} | {
            name: math.prod(dims) for name, dims, _ in metadata.other_outputs
        }
        found, notes = {}, self._type_notes(metadata, source_format)
        if self.takes_any_size(metadata, source_format):
            notes.append(
                f"{CONFIG} allows an input of any size. Tensors of {metadata.height} x {metadata.width} run on "
                "the model's devices, and others one at a time on the cpu; set `size` to the one that its clients "
                "send most"
            )
        for name, size in sizes.items():
            outputs = self.declared_as(name, source_format)
            if name == metadata.output_name and source_format in ("tflite", "keras"):  # Conversion may rename it.
                outputs = outputs or [*self.outputs[:1]]
            if file := next((each.labels for each in outputs if each.labels), None):
                lines = [line.strip() for line in read_text(Path(file), notes).rstrip().split("\n")]
                found[name] = [*lines[:size], *map(str, range(len(lines), size))]
                if len(lines) != size:
                    notes.append(f"{file} has {len(lines)} lines for {size} classes; check that they line up")
        return found, notes

    def _type_notes(self, metadata: ModelMetadata, source_format: str) -> list[str]:
        own_dtypes = {metadata.output_name: "float32"} | {name: dtype for name, _, dtype in metadata.other_outputs}
        tensors = [(self.input, metadata.dtype)] if self.input else []
        tensors += [(each, own) for name, own in own_dtypes.items() for each in self.declared_as(name, source_format)]
        return [
            f"{CONFIG} declares {tensor.name} as TYPE_{tensor.data_type}, but it is served as {served}; "
            f"have its clients use {served}, and correct its data_type"
            for tensor, own_dtype in tensors
            if tensor.data_type and (served := served_type(tensor, own_dtype)) != tensor.data_type
        ]


def torch_name(position: int) -> str:
    return f"OUTPUT__{position}"


def position_in(name: str) -> int | None:
    """Returns the position in a name such as `OUTPUT__1` or `logits__1`, or None if the name has none."""
    digits = name.partition("__")[2]
    return int(digits) if re.fullmatch(r"[0-9]{1,9}", digits) else None


def positions_of(names: Sequence[str]) -> list[int]:
    """Returns the positions of a torch model's outputs, by Triton's rule.

    The names give the positions if all of them hold one, and otherwise their order does.
    """
    given = [position for position in map(position_in, names) if position is not None]
    return given if len(given) == len(names) else [*range(len(names))]


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """What Tripod uses from config.pbtxt.

    `latest` is how many of the highest versions are loaded, or None for all. `specific` names the versions instead.
    """

    signature: Signature = field(default_factory=Signature)
    kind: str = ""
    filename: str | None = None
    latest: int | None = 1
    specific: tuple[str, ...] = ()

    def eager(self, versions: Sequence[str]) -> list[str]:
        """Returns the versions that the version policy loads. `versions` are given highest first."""
        return [each for each in versions if each in self.specific] if self.specific else [*versions[: self.latest]]


def read_config(folder: Path) -> Config:
    path = folder / CONFIG
    if not path.is_file():
        return Config()
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over 1 MiB, so it is no model configuration; replace it or remove it")
    from google.protobuf import text_format

    from tripod.protos import message

    text = _LIST_WITHOUT_COLON.sub(lambda found: found[1] or ":", read_text(path))
    try:
        config = text_format.Parse(text, message("inference.ModelConfig")(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise UserError(f"{path} cannot be read ({brief(error, 200)}); correct it, or remove it") from error
    policy = config.version_policy
    return Config(
        signature=_signature(config, folder),
        kind=config.platform or config.backend,
        filename=config.default_model_filename or None,
        latest=None if policy.HasField("all") else policy.latest.num_versions or 1,
        specific=tuple(map(str, policy.specific.versions)),
    )


def _signature(config: Any, folder: Path) -> Signature:
    image = next((each for each in config.input if len(each.dims) >= 3), None)
    # Triton reads a missing size as 0, unless it has to work the shapes out as well.
    is_given = config.HasField("max_batch_size") or image is not None
    positions = positions_of([each.name for each in config.output])
    return Signature(
        max_batch_size=max(config.max_batch_size, 0) if is_given else None,
        input=image and Declared(name=image.name, dims=tuple(image.dims), data_type=_data_type(image)),
        outputs=tuple(
            Declared(
                name=each.name,
                dims=tuple(each.dims),
                data_type=_data_type(each),
                labels=str(folder / each.label_filename) if each.label_filename else None,
                position=position,
            )
            for each, position in zip(config.output, positions, strict=True)
        ),
        layout=image and (None, "nhwc", "nchw")[image.format % 3],
    )


def _data_type(tensor: Any) -> str | None:
    known = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number.get(tensor.data_type)
    return known.name.removeprefix("TYPE_") if known and known.number else None
