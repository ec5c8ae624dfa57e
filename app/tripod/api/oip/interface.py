"""Describes a model's inputs and outputs to this protocol's clients, from config.pbtxt or else from its file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tripod.errors import RequestError
from tripod.models.sources import GRAPHS
from tripod.models.triton import Declared, Signature, position_in, served_type
from tripod.supervisor.routes import ServedModel
from tripod_backends import ImageInput


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """One output tensor of a model: the `size` values of an image's raw result that begin at `start`.

    `shape` has -1 only for the batch. Metadata gives `shown_shape`, which also has -1 wherever config.pbtxt does.
    """

    names: tuple[str, ...]
    datatype: str
    shape: tuple[int, ...]
    shown_shape: tuple[int, ...]
    start: int
    size: int
    labels: Sequence[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Interface:
    """A model's input and outputs. The first output holds the scores.

    A tensor may have several names. Requests may use any of them, and metadata shows the first.
    """

    image: ImageInput
    input_names: tuple[str, ...]
    input_datatype: str
    input_shape: tuple[int, ...]
    shown_input_shape: tuple[int, ...]
    outputs: tuple[Output, ...]
    is_batched: bool

    def output(self, name: str) -> Output:
        for each in self.outputs:
            if name in each.names:
                return each
        names = ", ".join(repr(each.names[0]) for each in self.outputs)
        raise RequestError(
            "bad_request",
            f"the model has no output {name[:100]!r}; ask for {names}. If its file has that one, list it in "
            "config.pbtxt or the keep_outputs setting",
        )

    def allows(self, shape: Sequence[int]) -> bool:
        """Return whether an input of variable size takes one image or a batch of that shape."""
        wanted = self.shown_input_shape[-3:]
        if self.shown_input_shape == self.input_shape or len(shape) not in (3, 4):
            return False
        return all(each in (-1, size) for each, size in zip(wanted, shape[-3:], strict=True))

    def shape(self, output: Output, images: int, classes: int) -> list[int]:
        """Return an output's shape in a response. If the declared shape has no batch axis, several images get one."""
        is_bare = images == 1 and not self.is_batched
        if classes:
            return [*([] if is_bare else [images]), min(classes, output.size)]
        if output.shape[0] == -1:
            return [images, *output.shape[1:]]
        return list(output.shape) if is_bare else [images, output.size]


def interface(model: ServedModel) -> Interface:
    prepared, signature = model.prepared, model.entry.signature or Signature()
    metadata, image, is_batched = prepared.metadata, prepared.model.input, signature.max_batch_size != 0
    is_torch, taken = prepared.source.format not in GRAPHS, {each.name for each in signature.outputs}
    outputs: list[Output] = []
    for name, dims, dtype in [(metadata.output_name, [prepared.classes], "float32"), *metadata.other_outputs]:
        is_scores, declarations = not outputs, signature.declared_as(name, prepared.source.format)
        position = position_in(name) or (0 if is_scores else None)
        aliases = [name, *[f"OUTPUT__{position}", f"output__{position}"] * (is_torch and position is not None)]
        names = [*(each.name for each in declarations), *(each for each in aliases if each not in taken)]
        declared = next(iter(declarations), None)
        shape = _shape(declared, dims, is_batched=is_batched)
        outputs.append(
            Output(
                names=tuple(names or [name]),
                datatype=served_type(declared, dtype),
                shape=shape,
                shown_shape=_with_variable_sizes(shape, declared),
                start=sum(each.size for each in outputs),
                size=math.prod(dims),
                labels=prepared.labels if is_scores else prepared.other_labels.get(name, ()),
            )
        )
    named = [signature.input.name] if signature.input else []
    shape = _shape(signature.input, metadata.own_shape or image.shape(1)[1:], is_batched=is_batched)
    takes_any_size = signature.takes_any_size(metadata, prepared.source.format)
    return Interface(
        image=image,
        input_names=(*named, image.name, *("INPUT__0", "input__0") * is_torch),
        input_datatype=served_type(signature.input, image.dtype),
        input_shape=shape,
        shown_input_shape=_with_variable_sizes(shape, signature.input) if takes_any_size else shape,
        outputs=tuple(outputs),
        is_batched=is_batched,
    )


def _with_variable_sizes(shape: tuple[int, ...], declared: Declared | None) -> tuple[int, ...]:
    if not declared or len(declared.dims) > len(shape):
        return shape
    dims = (*shape[: len(shape) - len(declared.dims)], *declared.dims)
    return tuple(-1 if given == -1 else size for given, size in zip(dims, shape, strict=True))


def _shape(declared: Declared | None, own: Sequence[int], *, is_batched: bool) -> tuple[int, ...]:
    """Return a tensor's shape as config.pbtxt declares it, or the model's own if the declared one does not fit."""
    dims = declared.dims if declared else ()
    has_batch = not is_batched and len(dims) > len(own) and dims[0] == -1
    dims = dims[has_batch:]
    if len(dims) >= len(own):
        filled = (*[1] * (len(dims) - len(own)), *own)
        dims = tuple(size if size > 0 else known for size, known in zip(dims, filled, strict=True))
    if not dims or min(dims) < 1 or math.prod(dims) != math.prod(own):
        dims = tuple(own)
    return (-1, *dims) if is_batched or has_batch else dims or (1,)
