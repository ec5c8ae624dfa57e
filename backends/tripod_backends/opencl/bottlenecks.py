"""Runs a depthwise convolution and the 1 x 1 ones around it as one launch, on a CPU."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tripod_backends.graph.ir import Array
from tripod_backends.graph.lowering import Program
from tripod_backends.graph.steps import Conv, Step, Window
from tripod_backends.graph.views import Storage
from tripod_backends.opencl.launch import (
    Defines,
    Launch,
    Traits,
    activation_defines,
    ceil_div,
    each_item,
    places,
    window_defines,
)
from tripod_backends.opencl.variants import is_plain, is_product

# Each strip expands the lines around it again, and each line reads all the weights again.
_FEWEST_LINES = 7
_FEWEST_PIXELS = 14
_LARGEST_KERNEL = 5
_SPAN = 7


@dataclass(frozen=True, slots=True)
class Bottleneck:
    """A depthwise convolution with a 1 x 1 convolution before it, after it, or both.

    If its channels are cut into several `slices`, it has only the one before.
    """

    expand: Conv | None
    depthwise: Conv
    project: Conv | None
    slices: int = 1

    @property
    def steps(self) -> list[Conv]:
        return [step for step in (self.expand, self.depthwise, self.project) if step]


def bottlenecks(program: Program, traits: Traits) -> list[Bottleneck]:
    """Returns the bottlenecks that are faster as one launch, and whose lines fit the device's local memory."""
    readers = Counter([program.output.storage, *(view.storage for step in program.steps for view in step.operands)])

    def feeds(first: Conv, second: Conv) -> bool:
        is_whole = first.y.size == first.y.storage.size == second.x.size and first.window.output == second.window.input
        return is_whole and first.y.storage is second.x.storage and readers[first.y.storage] == 1 and not first.residual

    found: list[Bottleneck] = []
    steps = [None, *program.steps, None]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if not (isinstance(step, Conv) and _suits(step, traits)):
            continue
        is_free = not (found and before is found[-1].project)
        expand = first if is_free and (first := _pointwise(before, traits)) and feeds(first, step) else None
        project = last if (last := _pointwise(after, traits)) and feeds(step, last) else None
        if _has_strips(step, traits) and (expand or project):
            found.append(Bottleneck(expand, step, project))
        elif expand:
            vecs = step.groups // traits.vector_width
            found.append(Bottleneck(expand, step, None, vecs // next(n for n in (3, 2, 1) if vecs % n == 0)))
    return found


def _suits(step: Conv, traits: Traits) -> bool:
    window, width = step.window, step.window.output[1]
    if is_product(step) or not is_plain(step) or step.residual or step.groups % traits.vector_width:
        return False
    pitch = max((width - 1) * window.stride[1] + window.kernel[1], window.before[1] + window.input[1])
    return (
        window.dilation == (1, 1)
        and max(window.kernel) <= _LARGEST_KERNEL
        and width >= _SPAN
        and 4 * step.groups * (window.kernel[0] * pitch + width) <= traits.local_bytes
    )


def _has_strips(step: Conv, traits: Traits) -> bool:
    height, width = step.window.output
    return height >= _FEWEST_LINES * traits.compute_units and width >= _FEWEST_PIXELS


def _pointwise(step: Step | None, traits: Traits) -> Conv | None:
    if not (
        isinstance(step, Conv) and step.groups == 1 and is_plain(step) and len(step.weights) >= traits.vector_width
    ):
        return None
    return step if step.window == Window(input=step.window.input, output=step.window.input) else None


def _tile(pixels: int, columns: int, traits: Traits) -> tuple[int, int]:
    """Returns the rows and vectors of a tile, by the same cost model as for `product_vector.cl`."""
    registers, vecs = 16 if traits.vector_width == 8 else 32, ceil_div(columns, traits.vector_width)
    tiles = [(r, v) for r in range(1, min(pixels, _SPAN) + 1) for v in range(1, 5) if (r + 1) * v < registers]

    def cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        each = max(rows * vectors, 8, rows + vectors) + 0.75 * (rows + vectors)
        return ceil_div(pixels, rows) * ceil_div(vecs, vectors) * each

    return min(tiles, key=cycles)


def _panels(step: Conv, channels: slice, vectors: int, width: int) -> Array:
    """Packs a convolution's weights into panels, each of which starts with its biases."""
    matrix = np.concatenate([step.bias[None], step.weights[:, :, 0, 0].T])[:, channels]
    columns = matrix.shape[1]
    starts = np.minimum(np.arange(0, ceil_div(columns, vectors * width) * vectors) * width, columns - width)
    return matrix[:, (starts[:, None] + np.arange(width)).reshape(-1, vectors * width)].transpose(1, 0, 2).ravel()


def bottleneck_launch(block: Bottleneck, traits: Traits) -> Launch:
    middle, first, last, width = block.depthwise, block.steps[0], block.steps[-1], traits.vector_width
    height, inner = middle.window.output[0], middle.groups // block.slices
    strip = ceil_div(height, ceil_div(traits.compute_units, block.slices))
    defines: dict[str, int | float | str] = {}

    def product(name: str, step: Conv | None, channels: slice) -> Array:
        if not step:
            return np.empty(0, np.float32)
        rows, vectors = _tile(step.window.output[1], len(step.bias[channels]), traits)
        own: Defines = {"ROWS": rows, "VECTORS": vectors, **activation_defines(step.activation)}
        defines.update({f"{name}_{key}": value for key, value in own.items()})
        return _panels(step, channels, vectors, width)

    def parts(channels: slice) -> list[Array]:
        taps = np.concatenate([middle.bias[channels], middle.weights[channels, 0].transpose(1, 2, 0).ravel()])
        return [product("E", block.expand, channels), taps, product("P", block.project, slice(None))]

    weights = [each for start in range(0, middle.groups, inner) for each in parts(slice(start, start + inner))]
    filter_start, project_start, slice_weights = accumulate(map(len, weights[:3]))
    return Launch(
        layer=middle.layer,
        file="bottleneck",
        kernel="bottleneck",
        defines={
            **defines,
            **window_defines(middle.window),
            **activation_defines(middle.activation),
            **places(X=first.x, Y=last.y, R=last.residual),
            "WIDTH": width,
            "DEPTH": first.weights.shape[1] * first.groups,
            "INNER": inner,
            "SLICES": block.slices,
            "COLUMNS": len(last.weights),
            "EXPANDS": block.expand is not None,
            "PROJECTS": block.project is not None,
            "RESIDUAL": last.residual is not None,
            "STRIP": strip,
            "SPAN": _SPAN,
            "FILTER_START": filter_start,
            "PROJECT_START": project_start,
            "SLICE_WEIGHTS": slice_weights,
        },
        arguments=[
            first.x.storage,
            Storage.holding(np.concatenate(weights)),
            (last.residual or first.x).storage,
            last.y.storage,
        ],
        work_items=each_item(block.slices * ceil_div(height, strip)),
        group_size=1,
        flops=sum(2 * step.weights.size * step.window.pixels for step in block.steps),
    )
