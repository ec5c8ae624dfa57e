"""Operators that work value by value."""

from tripod_backends.graph.ir import NO_ACTIVATION, Node, Shape
from tripod_backends.graph.lowering.builder import Builder, Rule, Unsupported
from tripod_backends.graph.views import View

_BINARY = {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "PRelu": "prelu"}
# A truth value is held as the float 1 or 0.
_LOGICAL = {"And": "min", "Equal": "equal", "Less": "less", "LessOrEqual": "less_or_equal", "Or": "max"}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_or_equal"}
CONDITIONS = frozenset({*_LOGICAL, *_MIRRORED, "Not"})
"""The operators whose result is a truth value."""
_VARIADIC = {"Sum": "add", "Max": "max", "Min": "min"}


def _activation(builder: Builder, node: Node, shape: Shape) -> View:
    return builder.elementwise("copy", shape, builder.view(node.inputs[0]), activation=node.activation)


def _binary(builder: Builder, node: Node, shape: Shape) -> View:
    if "axis" in node.attributes:
        raise Unsupported("broadcasting by axis, from before opset 7")
    addend = builder.graph.constants.get(node.inputs[1])
    if node.op == "Add" and addend is not None and not addend.any() and node.activation == NO_ACTIVATION:
        return builder.view(node.inputs[0]).broadcast(shape)  # Exported attention adds a mask that hides nothing.
    return builder.elementwise(_BINARY[node.op], shape, *map(builder.view, node.inputs), activation=node.activation)


def _condition(builder: Builder, node: Node, shape: Shape) -> View:
    if "axis" in node.attributes:
        raise Unsupported("broadcasting by axis, from before opset 7")
    operands = [builder.view(name) for name in node.inputs]
    if node.op == "Not":
        return builder.elementwise("equal", shape, *operands, View.of(0.0))
    if node.op in _MIRRORED:
        return builder.elementwise(_MIRRORED[node.op], shape, *reversed(operands))
    return builder.elementwise(_LOGICAL[node.op], shape, *operands)


def _where(builder: Builder, node: Node, shape: Shape) -> View:
    return builder.elementwise("where", shape, *map(builder.view, node.inputs))


def _power(builder: Builder, node: Node, shape: Shape) -> View:
    x, exponent = map(builder.view, node.inputs)
    if builder.graph.scalar(node.inputs[1]) == 2:
        return builder.elementwise("mul", shape, x, x)
    return builder.elementwise("pow", shape, x, exponent)


def _variadic(builder: Builder, node: Node, shape: Shape) -> View:
    result, *rest = map(builder.view, node.inputs)
    for operand in rest:
        result = builder.elementwise(_VARIADIC[node.op], shape, result, operand)
    return result


def _affine(builder: Builder, node: Node, shape: Shape) -> View:
    scale, shift = (View.of(builder.constant(name).reshape(-1, *[1] * (len(shape) - 2))) for name in node.inputs[1:])
    return builder.elementwise("mul", shape, builder.view(node.inputs[0]), scale, shift, activation=node.activation)


def _cast(builder: Builder, node: Node, shape: Shape) -> View:
    """Lowers a cast to a float type, which needs no step: values are float32 already, even in a float16 model."""
    return builder.view(node.inputs[0])


RULES: dict[str, Rule] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_VARIADIC, _variadic),
    **dict.fromkeys(CONDITIONS, _condition),
    "Activation": _activation,
    "Affine": _affine,
    "Cast": _cast,
    "CastLike": _cast,
    "Pow": _power,
    "Where": _where,
}
