"""A graph's declared inputs and outputs, and which input is the image."""

from dataclasses import dataclass

import onnx
from onnx import helper

from tripod_backends.errors import UnsupportedModel
from tripod_backends.graph.static import real_inputs
from tripod_backends.model import Layout

Dims = tuple[int | None, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class DeclaredInput:
    """An input as the graph declares it. In `dims`, None stands for a size that the graph leaves open."""

    name: str
    dims: Dims
    dtype: str


def dims_of(value: onnx.ValueInfoProto) -> Dims | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)


def describe(value: onnx.ValueInfoProto) -> str:
    dims = dims_of(value)
    return f"{value.name} [{'...' if dims is None else ', '.join(str(dim or '?') for dim in dims)}]"


def image_input(model: onnx.ModelProto, wanted: str | None) -> DeclaredInput:
    inputs = real_inputs(model)
    listing = ", ".join(map(describe, inputs)) or "none"
    if wanted is not None and wanted not in [value.name for value in inputs]:
        raise UnsupportedModel(
            f"it has no input called {wanted!r}; its inputs are: {listing}. Correct the `input` setting, or remove it"
        )
    images = [value for value in inputs if wanted in (None, value.name) and len(dims_of(value) or "nchw") in (3, 4)]
    if not images or not images[0].type.HasField("tensor_type"):
        raise UnsupportedModel(f"it takes no image; its inputs are: {listing}. Tripod serves image classifiers only")
    if len(images) > 1:
        raise UnsupportedModel(f"it has several inputs that could be the image: {listing}; name one with `input`")
    dtype = helper.tensor_dtype_to_np_dtype(images[0].type.tensor_type.elem_type).name
    if dtype not in ("float32", "float16", "uint8"):
        raise UnsupportedModel(
            f"its input {describe(images[0])} is {dtype}; export it with a float32, float16, uint8 or int8 image input"
        )
    return DeclaredInput(name=images[0].name, dims=dims_of(images[0]) or (None,) * 4, dtype=dtype)


def layouts_for(dims: Dims) -> list[Layout]:
    """Returns the layouts that put 3 or 1 on the channel axis, or else those that leave that axis open."""
    axes: dict[Layout, int | None] = {"nchw": dims[-3], "nhwc": dims[-1]}
    for acceptable in ((3,), (1,), (None,)):
        if found := [layout for layout, size in axes.items() if size in acceptable]:
            return found
    return []


def holds_floats(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type in (
        onnx.TensorProto.FLOAT,
        onnx.TensorProto.FLOAT16,
        onnx.TensorProto.DOUBLE,
    )
