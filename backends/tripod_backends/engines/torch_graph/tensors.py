"""A program's storage and views as torch tensors, with the batch as one more axis in front."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import torch

from tripod_backends.graph.ir import Array
from tripod_backends.graph.views import Storage, View


class Place:
    """The device that a program's constants go to, and the type that its products are computed in."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def put(self, values: Array) -> torch.Tensor:
        """Uploads a constant in the device's type.

        A mask's most negative float32 stays finite in a narrower type, or a masked row would become NaN.
        """
        tensor, most = torch.from_numpy(np.array(values, np.float32, order="C")), torch.finfo(self.dtype).max
        if self.dtype != torch.float32:
            tensor = torch.where(tensor.isinf(), tensor, tensor.clamp(-most, most))
        return tensor.to(self.device, self.dtype)


class Tensors:
    """The tensors that are alive during one run. Each storage is a contiguous [items, size]."""

    def __init__(
        self, items: int, place: Place, constants: Mapping[Storage, torch.Tensor], pieced: Collection[Storage]
    ) -> None:
        """Starts with the constants. `pieced` is the storage that several steps write, as for a Concat or a Pad."""
        self.items = items
        self._place, self._pieced = place, pieced
        self._held = dict(constants)

    def read(self, view: View) -> torch.Tensor:
        """Returns a view's values as [items, *view.shape].

        torch has no negative strides, so a view that runs backwards is copied.
        """
        backwards = [axis for axis, stride in enumerate(view.strides) if stride < 0]
        offset = view.offset + sum((view.shape[axis] - 1) * view.strides[axis] for axis in backwards)
        tensor = self._strided(view.storage, view.shape, tuple(map(abs, view.strides)), offset)
        return tensor.flip([axis + 1 for axis in backwards]) if backwards else tensor

    def rows(self, view: View, *shape: int) -> torch.Tensor:
        """Returns a dense view's values in the order of memory, as [any, *shape]."""
        flat = self._strided(view.storage, (view.size,), (1,), view.offset)
        return flat.reshape(self.items * view.size // math.prod(shape), *shape)

    def write(self, view: View, values: torch.Tensor) -> None:
        """Stores a view's values, given in the order of memory. Where it can, it keeps `values` without copying."""
        if view.storage not in self._pieced:
            self._held[view.storage] = values.reshape(self.items, view.size).contiguous()
            return
        if view.storage not in self._held:
            shape = self.items, view.storage.size
            self._held[view.storage] = torch.empty(shape, dtype=self._place.dtype, device=self._place.device)
        self.read(view.transposed(view.order)).copy_(values)

    def drop(self, storage: Storage) -> None:
        del self._held[storage]

    def _strided(self, storage: Storage, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
        base = self._held[storage]
        return base.as_strided((self.items, *shape), (storage.item_stride, *strides), base.storage_offset() + offset)
