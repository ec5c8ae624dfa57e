"""A kernel launch as plain data, and the facts about a device that shape one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tripod_backends.graph.ir import Activation, Array
from tripod_backends.graph.steps import Window
from tripod_backends.graph.views import Storage, View

Defines = Mapping[str, int | float | str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    is_cpu: bool
    vector_width: int
    compute_units: int
    work_items: int
    local_bytes: int
    buffer_bytes: int

    def width_for(self, count: int) -> int:
        """The widest vector that divides `count`."""
        return math.gcd(self.vector_width, count)

    @property
    def light_group(self) -> int:
        """The work-group for a kernel whose work-items do a few operations each."""
        return min(64, self.work_items)

    @property
    def heavy_group(self) -> int:
        """For a kernel that loops. CPU drivers would interleave a larger group's loops through memory."""
        return 1 if self.is_cpu else self.light_group


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """`work_items` gives the size of the range for a number of batch items. `flops` is for one item."""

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


def places(**views: View | None) -> Defines:
    """T_OFFSET and T_ITEM for each tensor T."""
    defines = {}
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
