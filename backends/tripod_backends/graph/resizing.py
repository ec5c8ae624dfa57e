"""Describes Resize and the older Upsample as one weighted sum of neighbours along each axis that changes.

Where ONNX leaves rounding open, sizes and coordinates are computed as ONNX Runtime does it, in float32.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tripod_backends.graph.ir import Array, Graph, Node, Shape

OPERATORS = ("Resize", "Upsample")

# A coordinate this near to the middle between two pixels counts as a tie.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
}


class UnknownMode(Exception):
    """An attribute has a value that ONNX does not define. The message names it."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class AxisResize:
    """The resizing of one axis.

    Each new pixel along `axis` is a weighted sum of old `positions`; those and `weights` are [new pixels, taps].
    `filling` broadcasts to the result and is added to it. It is 0 except where a crop reaches beyond the image.
    """

    axis: int
    positions: Array
    weights: Array
    filling: Array


def has_constant_parameters(node: Node, graph: Graph) -> bool:
    return all(name in graph.constants for name in node.inputs[1:] if name)


def resized_shape(node: Node, graph: Graph, inferred: Shape) -> Shape:
    """Returns the shape that runtimes give a resized tensor.

    ONNX's shape inference multiplies in float64, and so makes 6 of 10 pixels at a scale of 0.7 where runtimes make 7.
    """
    if (scales := _stated_scales(node, graph)) is None:
        return inferred
    old = graph.shapes[node.inputs[0]]
    sizes = {axis: int(scale * np.float32(old[axis])) for axis, scale in zip(_axes(node, old), scales, strict=True)}
    return tuple(sizes.get(axis, size) for axis, size in enumerate(old))


def axis_resizes(node: Node, graph: Graph) -> Iterator[AxisResize]:
    """Yields the resizing of each axis, for a node with constant parameters and known shapes.

    Axes that shrink come first, to leave less work.
    """
    old, new, options = graph.shapes[node.inputs[0]], graph.shapes[node.outputs[0]], node.attributes
    axes = _axes(node, old)
    scales = dict(zip(axes, _scales(node, graph, axes), strict=True))
    regions = {}
    if options.get("coordinate_transformation_mode") == "tf_crop_and_resize" and node.input(1):
        regions = dict(zip(axes, graph.constants[node.input(1)].astype(np.float32).reshape(2, -1).T, strict=True))
    for axis in sorted(axes, key=lambda axis: scales[axis]):
        size, scale = old[axis], scales[axis]
        if (size, scale) == (new[axis], 1) and not regions:
            continue
        if graph.opset < 11:
            rounding = "ceil" if scale < 1 else "floor"
            options = {**options, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        centres = _centres(options, size, new[axis], scale, regions.get(axis))
        positions, weights = _taps(options, centres.astype(np.float64), size, scale)
        outside = (centres < 0) | (centres > size - 1) if regions else np.zeros(len(centres), bool)
        filling = np.where(outside, options.get("extrapolation_value", 0.0), 0).reshape(-1, *[1] * len(old[axis + 1 :]))
        yield AxisResize(axis=axis, positions=positions, weights=weights * ~outside[:, None], filling=filling)


def resized_constant(node: Node, graph: Graph) -> Array:
    """Computes a node whose input is a constant of floats, such as a position embedding."""
    values = graph.constants[node.inputs[0]]
    for each in axis_resizes(node, graph):
        matrix = np.zeros((len(each.positions), values.shape[each.axis]))
        np.add.at(matrix, (np.arange(len(matrix))[:, None], each.positions), each.weights)
        values = np.moveaxis(np.tensordot(matrix, values, (1, each.axis)), 0, each.axis) + each.filling
    return np.ascontiguousarray(values, graph.dtypes[node.inputs[0]])


def _axes(node: Node, shape: Shape) -> list[int]:
    return [axis % len(shape) for axis in node.attributes.get("axes", range(len(shape)))]


def _stated_scales(node: Node, graph: Graph) -> Array | None:
    """Returns the scales that a node states, or None if it gives its new sizes instead."""
    if "scales" in node.attributes:
        return np.array(node.attributes["scales"], np.float32)
    scales = graph.constants.get(node.input(1 if graph.opset < 11 else 2))
    return scales if scales is not None and scales.size else None


def _scales(node: Node, graph: Graph, axes: list[int]) -> Array:
    """Returns the ratio of new size to old for each of `axes`, before the new size is rounded."""
    if (scales := _stated_scales(node, graph)) is not None:
        return scales
    old = np.array(graph.shapes[node.inputs[0]], np.float32)[axes]
    ratios: Array = graph.constants[node.input(3)].astype(np.float32) / old
    policy = node.attributes.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return ratios
    return np.full_like(ratios, ratios.min() if policy == "not_larger" else ratios.max())


def _centres(options: Mapping[str, Any], old: int, new: int, scale: float, region: Array | None) -> Array:
    """Returns where each new pixel lies among the old ones."""
    index = np.arange(new, dtype=np.float32)
    match options.get("coordinate_transformation_mode", "half_pixel"):
        case "asymmetric":
            return index / scale
        case "align_corners":
            return index * (old - 1) / max(new - 1, 1)
        case "pytorch_half_pixel" if new == 1:
            return index
        case "half_pixel" | "pytorch_half_pixel":
            return (index + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            offset = old / 2 * (1 - new / (scale * old))
            return (offset + (np.arange(new) + 0.5) / scale - 0.5).astype(np.float32)
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "tf_crop_and_resize" if region is not None:
            start, end = region
            offsets = index * (end - start) * (old - 1) / (new - 1) if new > 1 else (end - start) * (old - 1) / 2
            return np.atleast_1d(start * (old - 1) + offsets)
        case other:
            raise UnknownMode(f"coordinate transformation {other}")


def _taps(options: Mapping[str, Any], centres: Array, size: int, scale: float) -> tuple[Array, Array]:
    """Returns the old pixels that make up each new one, and their weights, both as [new pixels, taps]."""
    mode = options.get("mode", "nearest")
    if mode == "nearest":
        if (rounding := options.get("nearest_mode", "round_prefer_floor")) not in _ROUNDINGS:
            raise UnknownMode(f"nearest_mode {rounding}")
        return _ROUNDINGS[rounding](centres).clip(0, size - 1).astype(int)[:, None], np.ones((len(centres), 1))
    if mode not in ("linear", "cubic"):
        raise UnknownMode(f"mode {mode}")
    # Antialiasing widens the filter by as much as the image shrinks.
    narrowing = min(float(scale), 1) if options.get("antialias") else 1
    reach = int(np.ceil((1 if mode == "linear" else 2) / narrowing))
    positions = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
    distances = np.abs(positions - centres[:, None]) * narrowing
    weights = (1 - distances).clip(0) if mode == "linear" else _cubic(distances, options.get("cubic_coeff_a", -0.75))
    if options.get("exclude_outside"):
        weights = weights * ((positions >= 0) & (positions < size))
    totals = weights.sum(axis=1, keepdims=True)
    return positions.clip(0, size - 1), weights / np.where(totals == 0, 1, totals)


def _cubic(distances: Array, a: float) -> Array:
    """Keys' cubic convolution filter."""
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distances), a * np.polyval([1, -5, 8, -4], distances)
    return np.select([distances <= 1, distances < 2], [near, far])
