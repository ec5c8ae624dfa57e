"""A kernel launch as plain data, and the facts about a device that shape one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tripod_backends.graph.ir import Activation, Array
from tripod_backends.graph.steps import Window
from tripod_backends.graph.views import Storage, View

Defines = Mapping[str, int | float | str]
Family = Literal["vector", "tiled"]
Dot = Literal["", "plain", "khronos", "nvidia", "amd", "amd_mixed", "arm"]

_TYPES = {"float32": "float", "float16": "half", "int8": "char"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """The properties of a device that shape its launches.

    A GPU's compute unit is 64 to 128 lanes. `local_memory` is false where local memory is only ordinary memory. `dot`
    names the instruction that multiplies four pairs of bytes. In `dot` and in `sub_groups`, `plain` is a stand-in
    written in core OpenCL, with which any driver can check the kernels.
    """

    is_cpu: bool
    vector_width: int
    compute_units: int
    work_items: int
    local_bytes: int
    buffer_bytes: int
    local_memory: bool = True
    sub_groups: Literal["", "plain", "intel"] = ""
    sub_group_width: int = 8
    half_arithmetic: bool = False
    dot: Dot = ""
    spare_adders: bool = False
    """The processor adds vectors in units of their own, beside those that multiply and add, as AMD's Zen does."""

    def width_for(self, count: int) -> int:
        """Returns the widest vector that divides `count`."""
        return math.gcd(self.vector_width, count)

    @property
    def light_group(self) -> int:
        """The work-group size for a kernel whose work-items do a few operations each."""
        return min(64, 1 << self.work_items.bit_length() - 1)

    @property
    def heavy_group(self) -> int:
        """The work-group size for a kernel that loops.

        CPU drivers would interleave a larger group's loops through memory.
        """
        return 1 if self.is_cpu else self.light_group


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """One launch of a kernel.

    `work_items` gives the size of its range for a number of batch items, and `flops` is for one item.
    """

    layer: str
    file: str
    kernel: str
    defines: Defines
    arguments: Sequence[Storage | Array]
    work_items: Callable[[int], int]
    group_size: int
    flops: int = 0

    @property
    def storages(self) -> list[Storage]:
        return [argument for argument in self.arguments if isinstance(argument, Storage)]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def each_item(count: int) -> Callable[[int], int]:
    return lambda items: items * count


def formats(**views: View | None) -> Defines:
    """Returns the defines T_TYPE, T_SCALE and T_ZERO for each tensor T."""
    defines: dict[str, int | float | str] = {}
    for name, view in views.items():
        defines[f"{name}_TYPE"] = _TYPES[view.storage.element] if view else "float"
        defines[f"{name}_SCALE"] = float(view.scale) if view else 1.0
        defines[f"{name}_ZERO"] = float(view.zero) if view else 0.0
    return defines


def whole(storage: Storage, zero: int = 0) -> View:
    return View(storage, (storage.size,), (1,), zero=zero)


def aligned(width: int, views: Sequence[View | None], *distances: int) -> bool:
    """Returns whether each view's batch items start at multiples of `width` elements, and each distance is one too."""
    starts = [each for view in views if view for each in (view.offset, view.storage.item_stride)]
    return not any(each % width for each in (*starts, *distances))


def places(**views: View | None) -> Defines:
    """Returns the defines T_OFFSET and T_ITEM, with those of `formats`, for each tensor T."""
    defines = dict(formats(**views))
    for name, view in views.items():
        defines[f"{name}_OFFSET"] = view.offset if view else 0
        defines[f"{name}_ITEM"] = view.storage.item_stride if view else 0
    return defines


def activation_defines(activation: Activation) -> Defines:
    return {
        "ACTIVATION": f"ACT_{activation.kind.upper()}",
        "ALPHA": float(activation.alpha),
        "BETA": float(activation.beta),
    }


def window_defines(window: Window) -> Defines:
    pairs = {
        "IN": window.input,
        "OUT": window.output,
        "KERNEL": window.kernel,
        "STRIDE": window.stride,
        "DILATION": window.dilation,
        "PAD": window.before,
    }
    return {f"{name}_{axis}": size for name, pair in pairs.items() for axis, size in zip("HW", pair, strict=True)}
