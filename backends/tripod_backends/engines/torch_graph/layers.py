"""Turns each kind of step into a torch function.

No function keeps a reference to its step, or the step's weights would stay on the host too.

Below fp32, a reduction's result is fp32, and so is what follows from it value by value, until a product takes it. That
keeps a layer norm that is spelled out over several nodes from overflowing.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tripod_backends.engines.torch_graph.tensors import Place, Tensors
from tripod_backends.engines.torch_graph.values import BINARY, activated
from tripod_backends.engines.torch_graph.windows import Layer, convolution, pool
from tripod_backends.graph.steps import (
    Attention,
    Conv,
    LayerNorm,
    Lrn,
    Map,
    MatMul,
    Pool,
    Reduce,
    Resample,
    Softmax,
    Step,
)
from tripod_backends.graph.views import View

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "l2": lambda x: torch.linalg.vector_norm(x, dim=1, dtype=torch.float32),
    "max": lambda x: x.amax(1),
    "mean": lambda x: x.mean(1, dtype=torch.float32),
    "min": lambda x: x.amin(1),
    "sum": lambda x: x.sum(1, dtype=torch.float32),
}


def _number(view: View | None) -> float | None:
    fill = view.storage.fill if view and view.storage.size == 1 else None
    return fill().item() if fill else None


def _map(step: Map, place: Place) -> Layer:
    op, activation = step.op, step.activation
    x, b, c = (view and view.transposed(step.y.order) for view in (step.x, step.b, step.c))
    if op == "where":
        assert x and b and c
        condition, yes, no = x, b, c
        return lambda tensors: torch.where(tensors.read(condition) != 0, tensors.read(yes), tensors.read(no))
    if op in ("add", "mul") and _number(x) is not None:
        x, b = b, x
    # torch takes a plain number at full precision, so that an epsilon does not round to zero.
    number = _number(b) if op in ("add", "div", "mul", "pow", "sub") else None
    # Squares are on their way into a variance.
    widens = op == "pow" or (op == "mul" and x == b)

    def run(tensors: Tensors) -> Tensor:
        assert x is not None
        result = tensors.read(x).float() if widens else tensors.read(x)
        if b:
            result = BINARY[op](result, tensors.read(b) if number is None else number)
        if c:
            result = result + tensors.read(c)
        return activated(result, activation, may_overwrite=b is not None)

    return run


def _product(step: MatMul, place: Place) -> Layer:
    x, b = step.x, step.b
    return lambda tensors: tensors.read(x).to(place.dtype) @ tensors.read(b).to(place.dtype)


def _attention(step: Attention, place: Place) -> Layer:
    operands, scale, shape = (step.x, step.keys, step.values), step.scale, step.y.shape
    order = 0, *(axis + 1 for axis in step.y.order)
    mask = None if step.mask is None else place.put(step.mask.reshape(1, -1, *step.mask.shape[-2:]))

    def run(tensors: Tensors) -> Tensor:
        # The fused kernels take four axes, of which the last is contiguous.
        stacks = (tensors.read(view).to(place.dtype).flatten(1, -3) for view in operands)
        queries, keys, values = (each if each.stride(-1) == 1 else each.contiguous() for each in stacks)
        result = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        return result.reshape(tensors.items, *shape).permute(order)

    return run


def _reduce(step: Reduce, place: Place) -> Layer:
    x, count, inner, reduction = step.x, step.count, step.inner, _REDUCTIONS[step.op]
    return lambda tensors: reduction(tensors.rows(x, count, inner))


def _resample(step: Resample, place: Place) -> Layer:
    x, count, inner, (results, taps) = step.x, step.count, step.inner, step.positions.shape
    positions = torch.tensor(step.positions.reshape(-1), device=place.device)
    weights = None if taps == 1 and (step.weights == 1).all() else place.put(step.weights[..., None])

    def run(tensors: Tensors) -> Tensor:
        picked = tensors.rows(x, count, inner).index_select(1, positions)
        return picked if weights is None else (picked.unflatten(1, (results, taps)) * weights).sum(2)

    return run


def _softmax(step: Softmax, place: Place) -> Layer:
    x, count, function = step.x, step.count, torch.log_softmax if step.log else torch.softmax
    return lambda tensors: function(tensors.rows(x, count), 1, dtype=torch.float32)


def _layer_norm(step: LayerNorm, place: Place) -> Layer:
    x, count, epsilon = step.x, math.prod(step.scale.shape), step.epsilon
    scale, shift = place.put(step.scale).flatten(), place.put(step.shift).flatten()
    return lambda tensors: functional.layer_norm(
        tensors.rows(x, count).to(place.dtype), (count,), scale, shift, epsilon
    )


def _lrn(step: Lrn, place: Place) -> Layer:
    x, size, alpha, beta, bias = step.x, step.size, step.alpha, step.beta, step.bias

    def run(tensors: Tensors) -> Tensor:
        values = tensors.rows(x, x.shape[1]).float()
        squares = functional.pad(values.square(), ((size - 1) // 2, size // 2))
        return values / (bias + alpha * squares.unfold(1, size, 1).mean(2)).pow(beta)

    return run


_MAKERS: dict[type[Step], Callable[[Any, Place], Layer]] = {
    Attention: _attention,
    Conv: convolution,
    LayerNorm: _layer_norm,
    Lrn: _lrn,
    Map: _map,
    MatMul: _product,
    Pool: pool,
    Reduce: _reduce,
    Resample: _resample,
    Softmax: _softmax,
}


def layer_for(step: Step, place: Place) -> Layer:
    return _MAKERS[type(step)](step, place)
