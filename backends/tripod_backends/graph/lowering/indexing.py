"""Lowers the operators that pick or place values by index. The indices must be known at load."""

import math

import numpy as np

from tripod_backends.graph.ir import Array, Node, Shape
from tripod_backends.graph.lowering.builder import Builder, Rule, Unsupported
from tripod_backends.graph.views import View


def _within(indices: Array, sizes: int | Shape) -> Array:
    """Returns the indices with each negative one counted from the start of its axis instead of the end."""
    limits = np.array(sizes)
    if ((indices < -limits) | (indices >= limits)).any():
        raise Unsupported("an index is out of range")
    return np.asarray(indices % limits)


def _rows(builder: Builder, view: View, axes: int) -> View:
    """Returns the view with its first `axes` axes joined into one."""
    return builder.reshape(view, (math.prod(view.shape[:axes]), *view.shape[axes:]))


def _gather(builder: Builder, node: Node, shape: Shape) -> View:
    view = builder.view(node.inputs[0])
    axis = node.attributes.get("axis", 0) % len(view.shape)
    indices = _within(builder.constant(node.inputs[1]), view.shape[axis])
    return builder.reshape(builder.resample(view, axis, indices.reshape(-1, 1)), shape)


def _gather_elements(builder: Builder, node: Node, shape: Shape) -> View:
    view, axis = builder.view(node.inputs[0]), node.attributes.get("axis", 0)
    coordinates = list(np.indices(shape, sparse=True))
    coordinates[axis] = _within(builder.constant(node.inputs[1]), view.shape[axis])
    positions = np.ravel_multi_index(coordinates, view.shape)
    return builder.reshape(builder.resample(_rows(builder, view, len(shape)), 0, positions.reshape(-1, 1)), shape)


def _row_numbers(indices: Array, shape: Shape, batch_axes: int = 0) -> Array:
    """Returns the row that each tuple of indices names, once the indexed axes are joined into one."""
    end = batch_axes + indices.shape[-1]
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_axes]
    coordinates = np.moveaxis(_within(indices, shape[batch_axes:end]), -1, 0)
    return np.ravel(np.ravel_multi_index((*batches, *coordinates), shape[:end]))


def _gather_nd(builder: Builder, node: Node, shape: Shape) -> View:
    view, indices = builder.view(node.inputs[0]), builder.constant(node.inputs[1])
    batch_axes = node.attributes.get("batch_dims", 0)
    rows = _rows(builder, view, batch_axes + indices.shape[-1])
    return builder.reshape(builder.resample(rows, 0, _row_numbers(indices, view.shape, batch_axes)[:, None]), shape)


def _scatter_nd(builder: Builder, node: Node, shape: Shape) -> View:
    """Lowers ScatterND, the exported form of assigning to a slice.

    Each row of the result is picked from the old rows followed by the updates.
    """
    if (reduction := node.attributes.get("reduction", "none")) != "none":
        raise Unsupported(f"reduction {reduction}")
    indices = builder.constant(node.inputs[1])
    targets, old = _row_numbers(indices, shape), _rows(builder, builder.view(node.inputs[0]), indices.shape[-1])
    updates = builder.reshape(builder.view(node.inputs[2]), (len(targets), *old.shape[1:]))
    positions = np.arange(old.shape[0])
    positions[targets] = old.shape[0] + np.arange(len(targets))
    return builder.reshape(builder.resample(builder.join([old, updates], 0), 0, positions[:, None]), shape)


RULES: dict[str, Rule] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
}
