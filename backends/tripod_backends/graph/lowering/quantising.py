"""Quantised activations. Rounding is a way to store a tensor, and undoing it a way to read one."""

from dataclasses import replace

from tripod_backends.graph.ir import Node, Shape
from tripod_backends.graph.lowering import reductions
from tripod_backends.graph.lowering.builder import Builder, Rule, Unsupported
from tripod_backends.graph.quantised import signed_zero
from tripod_backends.graph.views import Storage, View


def _scale_and_zero(builder: Builder, node: Node) -> tuple[float, int]:
    scale, zero = builder.constant(node.inputs[1]), builder.constant(node.input(2)) if node.input(2) else None
    if scale.size > 1:
        raise Unsupported("activations with more than one scale")
    return float(scale.item()), 0 if zero is None else int(zero.item())


def _quantise(builder: Builder, node: Node, shape: Shape) -> View:
    dtype = builder.graph.dtypes[node.outputs[0]].name
    if dtype not in ("int8", "uint8"):
        raise Unsupported(f"{dtype} result")
    x, (scale, zero) = builder.view(node.inputs[0]), _scale_and_zero(builder, node)
    zero = signed_zero(zero, dtype)
    if (x.storage.element, x.scale, x.zero) != ("int8", scale, zero):
        if not _is_only_rounded(builder, node.inputs[0]):
            x = builder.copy(x, x.order)
        x = _written_as_bytes(builder, x, scale, zero)
    return replace(x, scale=1.0, zero=signed_zero(0, dtype))


def _written_as_bytes(builder: Builder, view: View, scale: float, zero: int) -> View:
    rounded = Storage(view.storage.size, element="int8")
    builder.steps = [
        replace(step, y=replace(step.y, storage=rounded, scale=scale, zero=zero))
        if step.y.storage is view.storage
        else step
        for step in builder.steps
    ]
    return replace(view, storage=rounded, scale=scale, zero=zero)


def _is_only_rounded(builder: Builder, name: str) -> bool:
    """Returns whether only the rounding reads a tensor, so that the steps that write it can round it themselves."""
    view = builder.views[name]
    return (
        view.is_plain
        and builder.graph.uses()[name] == 1
        and any(step.y.storage is view.storage for step in builder.steps)
        and [other for other, own in builder.views.items() if own.storage is view.storage] == [name]
        and not any(operand.storage is view.storage for step in builder.steps for operand in step.operands)
    )


def _dequantise(builder: Builder, node: Node, shape: Shape) -> View:
    x, (scale, zero) = builder.view(node.inputs[0]), _scale_and_zero(builder, node)
    return replace(x, scale=scale, zero=x.zero + zero)


def _max_pool(builder: Builder, node: Node, shape: Shape) -> View:
    """Lowers a max pool. A pool of bytes gives bytes, since it only picks among its inputs."""
    y = reductions.RULES["MaxPool"](builder, node, shape)
    dtype = builder.graph.dtypes[node.outputs[0]].name
    return _written_as_bytes(builder, y, 1.0, signed_zero(0, dtype)) if dtype in ("int8", "uint8") else y


RULES: dict[str, Rule] = {"MaxPool": _max_pool, "DequantizeLinear": _dequantise, "QuantizeLinear": _quantise}
