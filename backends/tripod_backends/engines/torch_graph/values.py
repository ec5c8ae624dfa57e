"""Elementwise functions of one or two values, on torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tripod_backends.graph.ir import Activation


def _clip(x: Tensor, low: float, high: float) -> Tensor:
    """Clamps a tensor, with bounds narrowed to its type, since torch refuses a bound that the type cannot hold."""
    most = torch.finfo(x.dtype).max
    return x.clamp(max(low, -most), min(high, most))


def _hard_sigmoid(x: Tensor, slope: float, offset: float) -> Tensor:
    if abs(slope - 1 / 6) < 1e-7 and offset == 0.5:
        return functional.hardsigmoid(x)
    return (slope * x + offset).clamp(0, 1)


_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "abs": lambda x, *_: x.abs(),
    "clip": _clip,
    "cos": lambda x, *_: x.cos(),
    "elu": lambda x, alpha, _: functional.elu(x, alpha),
    "erf": lambda x, *_: x.erf(),
    "exp": lambda x, *_: x.exp(),
    "gelu": lambda x, *_: functional.gelu(x),
    "gelu_tanh": lambda x, *_: functional.gelu(x, approximate="tanh"),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x, *_: functional.hardswish(x),
    "leaky_relu": lambda x, alpha, _: functional.leaky_relu(x, alpha),
    "log": lambda x, *_: x.log(),
    "mish": lambda x, *_: functional.mish(x),
    "neg": lambda x, *_: x.neg(),
    "none": lambda x, *_: x,
    "reciprocal": lambda x, *_: x.reciprocal(),
    "relu": lambda x, *_: x.relu(),
    "replace_nan": lambda x, value, _: x.masked_fill(x.isnan(), value),
    "selu": lambda x, alpha, gain: gain * functional.elu(x, alpha),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "sign": lambda x, *_: x.sign(),
    "silu": lambda x, alpha, _: functional.silu(x) if alpha == 1 else x * (alpha * x).sigmoid(),
    "sin": lambda x, *_: x.sin(),
    "softplus": lambda x, *_: functional.softplus(x),
    "sqrt": lambda x, *_: x.sqrt(),
    "tanh": lambda x, *_: x.tanh(),
}

BINARY: dict[str, Callable[[Any, Any], Tensor]] = {
    "add": torch.add,
    "div": torch.div,
    "equal": lambda x, b: (x == b).to(x.dtype),
    "less": lambda x, b: (x < b).to(x.dtype),
    "less_or_equal": lambda x, b: (x <= b).to(x.dtype),
    "max": torch.maximum,
    "min": torch.minimum,
    "mul": torch.mul,
    "pow": torch.pow,
    "prelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "sub": torch.sub,
}


def activated(x: Tensor, activation: Activation, *, may_overwrite: bool = False) -> Tensor:
    if may_overwrite and activation.kind == "relu":
        return x.relu_()
    return _ACTIVATIONS[activation.kind](x, activation.alpha, activation.beta)
