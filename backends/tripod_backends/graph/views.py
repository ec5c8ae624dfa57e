"""Tensors as strided views of storage, so that transposes, slices and most reshapes move no data."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from tripod_backends.graph.ir import Array, Shape

Element = Literal["float32", "float16", "int8"]


@dataclass(frozen=True, slots=True, eq=False)
class Storage:
    """A block of `size` elements.

    With `fill` it is a constant, which `fill` makes when it is uploaded. Without, each item of a batch has its own
    block.
    """

    size: int
    fill: Callable[[], Array] | None = None
    element: Element = "float32"

    @classmethod
    def holding(cls, value: Array, element: Element = "float32") -> Self:
        return cls(value.size, lambda: value, element)

    @property
    def size_bytes(self) -> int:
        return self.size * np.dtype(self.element).itemsize

    @property
    def item_stride(self) -> int:
        return 0 if self.fill else self.size


@dataclass(frozen=True, slots=True)
class View:
    """A tensor as strides into a storage. An element e of the storage stands for (e - zero) * scale."""

    storage: Storage
    shape: Shape
    strides: Shape
    offset: int = 0
    scale: float = 1.0
    zero: int = 0

    @classmethod
    def new(cls, shape: Shape, order: Sequence[int] | None = None) -> Self:
        """Returns a view of fresh storage, with the axes laid out in `order`, outermost first."""
        return cls(Storage(math.prod(shape)), shape, _dense_strides(shape, order))

    @classmethod
    def of(cls, value: Array | float) -> Self:
        array = np.asarray(value, np.float32)
        return cls(Storage.holding(array), array.shape, _dense_strides(array.shape, None))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        """Whether the view's elements are float32, with no scale or zero point."""
        return (self.storage.element, self.scale, self.zero) == ("float32", 1, 0)

    @property
    def order(self) -> Shape:
        """The axes from outermost to innermost in memory."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = _dense_strides(self.shape, order)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def transposed(self, axes: Sequence[int]) -> Self:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return replace(
            self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + start * self.strides[axis]
        )

    def broadcast(self, shape: Shape) -> Self:
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(own)) + tuple(own))

    def reshaped(self, shape: Shape) -> Self | None:
        """Returns the view in another shape, or None if the data would have to move."""
        sizes, (old_strides,) = merged_axes(self.shape, [self.strides])
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = sizes.pop(), old_strides.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def order_for_reshape(self, shape: Shape) -> Shape:
        """Returns the layout nearest to this one from which `shape` is a view.

        This keeps a channel shuffle channels-last.
        """
        boundaries = set(itertools.accumulate(shape, operator.mul))
        groups: list[list[int]] = [[]]
        for axis, product in enumerate(itertools.accumulate(self.shape, operator.mul)):
            groups[-1].append(axis)
            if product in boundaries:
                groups.append([])
        groups.sort(key=lambda group: -min((abs(self.strides[a]) for a in group if self.shape[a] > 1), default=0))
        return tuple(itertools.chain(*groups))


def merged_axes(shape: Shape, all_strides: Sequence[Shape]) -> tuple[list[int], list[list[int]]]:
    """Returns the fewest axes that walk several views of one shape together, as their sizes and strides."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in all_strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        pairs = list(zip(merged, (strides[axis] for strides in all_strides), strict=True))
        if sizes and all(outer[-1] == stride * size for outer, stride in pairs):
            sizes[-1] *= size
            for outer, stride in pairs:
                outer[-1] = stride
        else:
            sizes.append(size)
            for outer, stride in pairs:
                outer.append(stride)
    return sizes, merged


def _dense_strides(shape: Shape, order: Sequence[int] | None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)
