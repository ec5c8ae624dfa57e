"""A model's inputs and outputs as this protocol's clients know them: by config.pbtxt, or else by its own file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tripod.devices.routes import ServedModel
from tripod.errors import RequestError
from tripod.models.sources import GRAPHS
from tripod.models.triton import Declared, Signature
from tripod_backends import ImageInput

DATATYPES = {
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """It is `size` values of an image's raw outcome, from `start`. `shape` is as declared, with -1 for any batch."""

    names: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int
    labels: Sequence[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Interface:
    """Of each tensor's names, the first is the one that is shown. The scores are the first output."""

    image: ImageInput
    input_names: tuple[str, ...]
    input_shape: tuple[int, ...]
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

    def shape(self, output: Output, images: int, classes: int) -> list[int]:
        """Of an answer. Where the declared shape has no place for several images, they get an axis of their own."""
        is_bare = images == 1 and not self.is_batched
        if classes:
            return [*([] if is_bare else [images]), min(classes, output.size)]
        if output.shape[0] == -1:
            return [images, *output.shape[1:]]
        return list(output.shape) if is_bare else [images, output.size]


def interface(model: ServedModel) -> Interface:
    prepared, signature = model.prepared, model.entry.signature or Signature()
    facts, image, is_batched = prepared.facts, prepared.model.input, signature.max_batch_size != 0
    is_torch, one = prepared.source.format not in GRAPHS, facts.own_shape or image.shape(1)[1:]
    own = [(facts.output_name, [prepared.classes], "float32"), *facts.other_outputs]
    declared = {each.name: each for each in signature.outputs}
    first = (
        next((each for each in declared if each not in [name for name, _, _ in own[1:]]), None) if is_torch else None
    )
    outputs: list[Output] = []
    for name, dims, dtype in own:
        is_scores = not outputs
        shown = first or name if is_scores else name
        outputs.append(
            Output(
                names=(shown, name, *("OUTPUT__0", "output__0") * (is_torch and is_scores)),
                dtype=dtype,
                shape=_shape(declared.get(shown), dims, is_batched=is_batched),
                start=sum(each.size for each in outputs),
                size=math.prod(dims),
                labels=prepared.labels if is_scores else prepared.other_labels.get(name, ()),
            )
        )
    named = [signature.input.name] if signature.input else []
    return Interface(
        image=image,
        input_names=(*named, image.name, *("INPUT__0", "input__0") * is_torch),
        input_shape=_shape(signature.input, one, is_batched=is_batched),
        outputs=tuple(outputs),
        is_batched=is_batched,
    )


def _shape(declared: Declared | None, own: Sequence[int], *, is_batched: bool) -> tuple[int, ...]:
    """The declared shape, as far as it can hold the model's own."""
    dims = declared.dims if declared else ()
    has_batch = not is_batched and len(dims) > len(own) and dims[0] == -1
    dims = dims[has_batch:]
    if len(dims) >= len(own):
        filled = (*[1] * (len(dims) - len(own)), *own)
        dims = tuple(size if size > 0 else known for size, known in zip(dims, filled, strict=True))
    if not dims or min(dims) < 1 or math.prod(dims) != math.prod(own):
        dims = tuple(own)
    return (-1, *dims) if is_batched or has_batch else dims or (1,)
