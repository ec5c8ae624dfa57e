"""Rounds an OpenVINO graph's convolutions to bf16, so that no output gains a steady offset.

OpenVINO rounds each weight and bias to its nearest value. Where a large bias cancels inputs that are large and nearly
constant, that leaves an offset, and such offsets add to a ResNet's error. The inputs' means hardly depend on the
image, so seeded pixels find them as well as photos do.
"""

from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray
from openvino import opset13 as ops
from openvino._offline_transformations import apply_moc_transformations

from tripod_backends.model import Model

Array = NDArray[np.float32]

# Not that of the images which check a model, or the check would be flattered.
_SEED = 1
_MOST_CHANNELS_MOVED = 64
_HALF_STEP = 2**-8


def round_convolutions(core: Any, graph: Any, model: Model, threads: int) -> None:
    """Rounds the graph's convolutions to bf16. Only constants change, so this costs no time in a request."""
    apply_moc_transformations(graph, cf=True)  # Folds batch norm in, which would otherwise undo the rounding.
    layers = [layer for node in graph.get_ordered_ops() if (layer := _layer(node))]
    if not layers:
        return
    means = [ops.reduce_mean(convolution.input_value(0), np.array([0, 2, 3])) for convolution, _ in layers]
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    sample = model.input.tensor(model.input.sample(model.fixed_batch or 2, _SEED))
    found = core.compile_model(openvino.Model(means, graph.get_parameters()), "CPU", options)([sample])
    for layer, mean in zip(layers, found.to_tuple(), strict=True):
        weights, bias = (node.input_value(1).get_node().get_data() for node in layer)
        for node, values in zip(layer, without_offset(weights, bias, mean), strict=True):
            node.input(1).replace_source_output(ops.constant(values).output(0))


def _layer(node: Any) -> tuple[Any, Any] | None:
    """Returns a convolution and the addition of its bias, if `node` is that addition, or else None."""
    if node.get_type_name() != "Add" or node.get_element_type() != openvino.Type.f32:
        return None
    convolution, bias = (each.get_node() for each in node.input_values())
    if convolution.get_type_name() != "Convolution" or len(convolution.output(0).get_target_inputs()) > 1:
        return None
    weights = convolution.input_value(1).get_node()
    if not weights.get_type_name() == bias.get_type_name() == "Constant":
        return None
    return (convolution, node) if list(bias.shape) == [1, weights.shape[0], 1, 1] else None


@np.errstate(over="ignore")  # A tiny mean asks for a vast move, which is clipped.
def without_offset(weights: Array, bias: Array, means: Array) -> tuple[Array, Array]:
    """Returns the weights and the bias in bf16.

    Weights of the channels with the largest means may round the other way, to cancel the offset.
    """
    new_weights, new_bias = _nearest(weights), _nearest(bias)
    lost = (bias - new_bias).ravel() + (weights - new_weights).sum(axis=(2, 3)) @ means
    row, column = weights.shape[2] // 2, weights.shape[3] // 2  # The tap that padding reaches least.
    for channel in np.argsort(-np.abs(means))[: min(_MOST_CHANNELS_MOVED, np.count_nonzero(means))]:
        exact, rounded = weights[:, channel, row, column], new_weights[:, channel, row, column]
        room = _HALF_STEP * np.abs(exact)
        moved = _nearest(np.clip(rounded + lost / means[channel], exact - room, exact + room))
        lost -= (moved - rounded) * means[channel]
        rounded[:] = moved
    return new_weights, new_bias


def _nearest(values: Array) -> Array:
    """Rounds to bf16, which is the upper half of a float32. Ties go to the even value."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
