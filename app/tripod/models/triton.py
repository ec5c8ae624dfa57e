"""Triton's config.pbtxt, as far as it says something that the model's own file does not."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tripod.errors import UserError
from tripod.models.facts import Facts
from tripod.text import read_text
from tripod_backends.toolkit import brief

CONFIG = "config.pbtxt"
_MOST_BYTES = 1 << 20
# The parser can pass over an unknown list only if a colon comes before it, and Triton's own examples have none.
_LIST_WITHOUT_COLON = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*)|(?<=\w)(?=(?:\s|#.*\n)*+\[)""")


@dataclass(frozen=True, slots=True, kw_only=True)
class Declared:
    """An input or an output. `dims` leave the batch out, unless the model is declared not to batch."""

    name: str
    dims: tuple[int, ...]
    labels: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Signature:
    """What the model's Triton clients were told. `max_batch_size` is None where it was left to the server."""

    max_batch_size: int | None = None
    input: Declared | None = None
    outputs: tuple[Declared, ...] = ()
    layout: str | None = None

    def settings(self, *, is_onnx: bool) -> dict[str, Any]:
        """The model settings that follow. Only ONNX has names of its own; torch gives its scores first."""
        values: dict[str, Any] = {}
        if self.input and len(dims := self.input.dims[-3:]) == 3:
            last = self.layout == "nhwc" if self.layout else dims[2] in (1, 3) and dims[0] not in (1, 3)
            if min(size := dims[:2] if last else dims[1:]) > 0:
                values |= {"size": size, "layout": "nhwc" if last else "nchw"}
        outputs = self.outputs if is_onnx else sorted(self.outputs, key=_position)
        labelled = [each for each in outputs if each.labels]
        if is_onnx and self.input:
            values["input"] = self.input.name
        if is_onnx and (labelled or len(outputs) == 1):
            values["output"] = (labelled or outputs)[0].name
        if len(outputs) > 1 or (is_onnx and not outputs):
            values["keep_outputs"] = tuple(each.name for each in outputs) or ("*",)
        return values

    def labels(self, facts: Facts, *, is_onnx: bool) -> tuple[dict[str, list[str]], list[str]]:
        """By the model's own names for its outputs, with notes. As in Triton, line N is class N, and no more."""
        sizes = {facts.output_name: facts.outputs} | {name: math.prod(dims) for name, dims, _ in facts.other_outputs}
        found, notes = {}, []
        for place, output in enumerate(sorted(self.outputs, key=_position)):
            name = output.name if is_onnx or place else facts.output_name
            if output.labels and (size := sizes.get(name)):
                lines = [line.strip() for line in read_text(Path(output.labels)).rstrip().split("\n")]
                found[name] = [*lines[:size], *map(str, range(len(lines), size))]
                if len(lines) != size:
                    notes.append(f"{output.labels} has {len(lines)} lines for {size} classes; check that they line up")
        return found, notes


def _position(output: Declared) -> int:
    """Triton's names for torch end in two underscores and a position. Without one, the listed order counts."""
    found = re.search(r"__(\d{1,9})$", output.name)
    return int(found[1]) if found else 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """`latest` is how many of the highest versions are loaded, or None for all; `specific` names them instead."""

    signature: Signature = field(default_factory=Signature)
    kind: str = ""
    filename: str | None = None
    latest: int | None = 1
    specific: tuple[str, ...] = ()

    def eager(self, versions: Sequence[str]) -> list[str]:
        """Of `versions`, highest first, those that the policy names."""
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
    return Signature(
        max_batch_size=max(config.max_batch_size, 0) if is_given else None,
        input=image and Declared(name=image.name, dims=tuple(image.dims)),
        outputs=tuple(
            Declared(
                name=each.name,
                dims=tuple(each.dims),
                labels=str(folder / each.label_filename) if each.label_filename else None,
            )
            for each in config.output
        ),
        layout=image and (None, "nhwc", "nchw")[image.format % 3],
    )
