"""Rounds a quantised model's weights again, so that each layer's output stays closest to the float one's.

Rounding every weight to its nearest step is most of an int8 model's error. Here each input channel's error is passed on
to the channels that move with it, the method known as GPTQ, and what is left on average goes into the bias.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from tripod_backends.toolkit import host
from tripod_backends.toolkit.onnx_files import Provider, create_session

Array = NDArray[Any]

_MOST_CHANNELS = 4096
_MOST_SAMPLES_AN_IMAGE = 1024
_BLOCK = 64
# Short of 1, so that a constant channel's variance cannot round to below zero.
_CENTRING = 0.999


@dataclass(slots=True)
class Moments:
    """Running sums of a tensor's channels and of their products. `products` is None if there are too many channels."""

    count: int
    sums: Array
    products: Array | None

    @classmethod
    def empty(cls, channels: int) -> "Moments":
        products = np.zeros((channels, channels), np.float32) if channels <= _MOST_CHANNELS else None
        return cls(0, np.zeros(channels), products)

    def add(self, samples: Array) -> None:
        self.count += len(samples)
        self.sums += samples.sum(axis=0)
        if self.products is not None:
            self.products += samples.T @ samples


def refine(original: onnx.ModelProto, quantised: onnx.ModelProto, feeds: Iterable[Mapping[str, Array]]) -> None:
    """Rounds the weights of `quantised`, which ONNX Runtime made from `original`, more exactly. No scale changes."""
    floats, stored = ({each.name: each for each in model.graph.initializer} for model in (original, quantised))
    uses = Counter(name for node in original.graph.node for name in node.input)

    def is_own(name: str) -> bool:
        return name in floats and uses[name] == 1 and f"{name}_quantized" in stored

    def get(name: str) -> Array:
        return numpy_helper.to_array(stored[name])

    def put(name: str, values: Array) -> None:
        dtype = get(name).dtype
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        stored[name].CopyFrom(numpy_helper.from_array(values.astype(dtype), name))

    layers = [
        node
        for node in original.graph.node
        if node.op_type in ("Conv", "MatMul")
        and is_own(node.input[1])
        and (node.op_type == "Conv" or len(floats[node.input[1]].dims) == 2)
    ]
    found = _moments(original, {_source(node) for node in layers}, feeds) if layers else {}
    for node in layers:
        name, moments = node.input[1], found[_source(node)]
        wanted, steps = numpy_helper.to_array(floats[name]), get(f"{name}_quantized")
        if node.op_type == "MatMul":
            wanted, steps = wanted.T, steps.T
        # As [output, channel, tap], in units of each output's step.
        shape, scale = (*wanted.shape[:2], -1), get(f"{name}_scale").reshape(-1, 1, 1)
        exact, rounded = wanted.reshape(shape) / scale, steps.reshape(shape).astype(np.float32)
        groups, means = len(moments.sums) // exact.shape[1], moments.sums / moments.count
        bias = node.input[2] if len(node.input) > 2 and is_own(node.input[2]) else None
        if groups == 1 and moments.products is not None:
            spread = moments.products.astype(float) / moments.count - _CENTRING * np.outer(means, means) * bool(bias)
            rounded = passing_errors_on(exact, spread, moments.count, float(np.abs(rounded).max()))
            put(f"{name}_quantized", rounded.reshape(steps.shape) if node.op_type == "Conv" else rounded[:, :, 0].T)
        if bias:
            own_means = means.reshape(groups, -1).repeat(len(exact) // groups, axis=0)
            lost = (((exact - rounded) * scale).sum(axis=2) * own_means).sum(axis=1)
            put(f"{bias}_quantized", get(f"{bias}_quantized") + lost / get(f"{bias}_quantized_scale"))


def _source(node: onnx.NodeProto) -> tuple[str, int]:
    """Return the name of the tensor that a layer reads, and the axis of its channels."""
    return node.input[0], 1 if node.op_type == "Conv" else -1


def _moments(
    model: onnx.ModelProto, sources: set[tuple[str, int]], feeds: Iterable[Mapping[str, Array]]
) -> dict[tuple[str, int], Moments]:
    names, outputs = sorted({name for name, _ in sources}), model.graph.output
    added = [name for name in names if name not in [each.name for each in outputs]]
    outputs.extend(map(helper.make_empty_tensor_value_info, added))
    session = create_session(model.SerializeToString(), Provider(threads=host.compute_threads()))
    del outputs[len(outputs) - len(added) :]
    found: dict[tuple[str, int], Moments] = {}
    rng = np.random.default_rng(0)
    for feed in feeds:
        tensors = dict(zip(names, session.run(names, feed), strict=True))
        for name, axis in sorted(sources):
            samples = np.moveaxis(tensors[name], axis, -1).reshape(-1, tensors[name].shape[axis])
            if (name, axis) not in found:
                found[name, axis] = Moments.empty(samples.shape[1])
            found[name, axis].add(samples[rng.permutation(len(samples))[:_MOST_SAMPLES_AN_IMAGE]])
    return found


def passing_errors_on(exact: Array, spread: Array, samples: int, most: float) -> Array:
    """Round weights of shape [output, channel, tap] to whole numbers within `most`, as GPTQ does.

    Each channel's error is passed on to the later ones, by `spread`, their covariance over that many `samples`.
    """
    channels, order = len(spread), np.argsort(-np.diag(spread), kind="stable")
    # A covariance from few samples is trusted less, which tends to plain rounding.
    damping = (0.01 + 0.1 * channels / samples) * np.abs(np.diag(spread)).mean() + 1e-12
    shares = np.linalg.cholesky(np.linalg.inv(spread[np.ix_(order, order)] + damping * np.eye(channels))).T
    shares = (shares / np.diag(shares)[:, None]).astype(np.float32)
    rows = exact.transpose(1, 0, 2).reshape(channels, -1)[order]
    for start in range(0, channels, _BLOCK):
        end = min(start + _BLOCK, channels)
        errors = np.empty_like(rows[start:end])
        for at in range(start, end):
            whole = np.rint(rows[at]).clip(-most, most)
            errors[at - start], rows[at] = rows[at] - whole, whole
            rows[at + 1 : end] -= np.outer(shares[at, at + 1 : end], errors[at - start])
        rows[end:] -= shares[start:end, end:].T @ errors
    return rows[np.argsort(order)].reshape(channels, len(exact), -1).transpose(1, 0, 2)
