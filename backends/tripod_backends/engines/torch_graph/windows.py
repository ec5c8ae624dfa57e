"""Convolutions and pools on torch, whose own padding is the same on both sides."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tripod_backends.engines.torch_graph.tensors import Place, Tensors
from tripod_backends.engines.torch_graph.values import activated
from tripod_backends.graph.ir import Array
from tripod_backends.graph.steps import Conv, Pair, Pool, Window

Layer = Callable[[Tensors], Tensor]
"""Computes a step's result, in the order in which its view lies in memory."""


def convolution(step: Conv, place: Place) -> Layer:
    x, residual, window, groups, activation = step.x, step.residual, step.window, step.groups, step.activation
    weights, bias = place.put(step.weights), place.put(step.bias)
    channels = weights.shape[1] * groups
    # As a matrix product the bias costs no pass of its own over the result, which after cuDNN's convolution it does.
    is_linear = window.kernel == window.stride == (1, 1) and groups == 1 and not window.padded
    weights = weights.flatten(1) if is_linear else weights.contiguous(memory_format=torch.channels_last)

    def run(tensors: Tensors) -> Tensor:
        if is_linear:
            result = functional.linear(tensors.rows(x, channels).to(place.dtype), weights, bias)
        else:
            images, padding = _padded(
                tensors.rows(x, *window.input, channels).to(place.dtype), window, 0, window.before
            )
            result = _pixels(
                functional.conv2d(images, weights, bias, window.stride, padding, window.dilation, groups), window
            )
        if residual:
            result += tensors.rows(residual, *result.shape[1:])
        return activated(result, activation, may_overwrite=True)

    return run


def pool(step: Pool, place: Place) -> Layer:
    x, window, channels = step.x, step.window, step.x.shape[1]
    half = window.kernel[0] // 2, window.kernel[1] // 2

    def largest(tensors: Tensors) -> Tensor:
        images, padding = _padded(tensors.rows(x, *window.input, channels), window, -np.inf, half)
        return _pixels(functional.max_pool2d(images, window.kernel, window.stride, padding, window.dilation), window)

    if step.op == "max":
        return largest
    taps, counts = window.kernel[0] * window.kernel[1], _counts(window, with_padding=step.op == "mean_with_padding")
    correction = None if (counts == taps).all() else place.put(taps / counts[..., None])
    # torch's pool has no dilation.
    spread = None if window.dilation == (1, 1) else place.put(np.full((channels, 1, *window.kernel), 1 / taps))

    def mean(tensors: Tensors) -> Tensor:
        images, padding = _padded(tensors.rows(x, *window.input, channels).to(place.dtype), window, 0, half)
        if spread is None:
            means = functional.avg_pool2d(images, window.kernel, window.stride, padding)
        else:
            means = functional.conv2d(images, spread, None, window.stride, padding, window.dilation, channels)
        return _pixels(means, window) if correction is None else _pixels(means, window) * correction

    return mean


def _padded(pixels: Tensor, window: Window, fill: float, most: Pair) -> tuple[Tensor, Pair]:
    """Returns the images with any padding that the operator cannot add, and the padding that is left to it.

    `most` is the largest padding that the operator takes.
    """
    images = pixels.permute(0, 3, 1, 2)
    after = [max(0, _positions(window, axis).max() + 1 - window.input[axis]) for axis in (0, 1)]
    if all(after[axis] <= window.before[axis] <= most[axis] for axis in (0, 1)):
        return images, window.before
    return functional.pad(images, (window.before[1], after[1], window.before[0], after[0]), value=fill), (0, 0)


def _pixels(images: Tensor, window: Window) -> Tensor:
    """Returns an operator's result as channels-last, without the extra windows that symmetric padding added."""
    return images[:, :, : window.output[0], : window.output[1]].permute(0, 2, 3, 1)


def _positions(window: Window, axis: int) -> Array:
    """Returns where each output's taps lie in the unpadded input, as [outputs, taps]."""
    starts = np.arange(window.output[axis]) * window.stride[axis] - window.before[axis]
    return starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]


def _counts(window: Window, *, with_padding: bool) -> Array:
    """Returns how many taps count towards each output's mean."""

    def along(axis: int) -> Array:
        positions = _positions(window, axis)
        first, end = -window.before[axis] * with_padding, window.input[axis] + window.after[axis] * with_padding
        return np.asarray(((first <= positions) & (positions < end)).sum(axis=1))

    return np.outer(along(0), along(1))
