"""The ways to run a convolution or matrix product, and the rules that rank them. Needs no device."""

from dataclasses import dataclass

from tripod_backends.graph.steps import Conv, MatMul, Step, Window
from tripod_backends.opencl.launch import Family, Traits, aligned, ceil_div
from tripod_backends.opencl.tiles import SMALLEST, GroupTile, Work, ranked

# A block of weights larger than this does not stay in a core's cache from one tile to the next.
_PANEL_BYTES = 900 << 10


@dataclass(frozen=True, slots=True)
class VectorTile:
    """One work-item's share in `product_vector.cl`. A `paired` one multiplies as `pairs.py` describes."""

    rows: int
    vectors: int
    width: int
    paired: bool = False

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    def __str__(self) -> str:
        return f"{'paired' if self.paired else 'vector'} {self.rows}x{self.vectors}x{self.width}"


@dataclass(frozen=True, slots=True)
class SparseTile:
    """The block of results that `product_sparse.cl` holds in registers."""

    rows: int
    vectors: int
    width: int

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    def __str__(self) -> str:
        return f"sparse {self.rows}x{self.vectors}x{self.width}"


Tile = VectorTile | GroupTile | SparseTile


@dataclass(frozen=True, slots=True)
class Variant:
    """One way to run a product.

    `winograd` is the side of Winograd's output tile, or 0 for a direct convolution. `parts` is the number of pieces
    into which the sum is split.
    """

    tile: Tile
    winograd: int = 0
    parts: int = 1

    @property
    def spends_memory(self) -> bool:
        """Whether the variant gains its speed from larger weights, or from a buffer between its launches."""
        is_paired = isinstance(self.tile, VectorTile) and self.tile.paired
        return bool(self.winograd) or self.parts > 1 or is_paired or isinstance(self.tile, SparseTile)

    def __str__(self) -> str:
        extras = f", winograd {self.winograd}" * bool(self.winograd) + f", {self.parts} parts" * (self.parts > 1)
        return f"{self.tile}{extras}"


LAST_RESORTS = (VectorTile(1, 1, 1), SMALLEST)
"""One for each family. They need next to no resources, and are never the fastest."""


def is_product(step: Step) -> bool:
    if isinstance(step, Conv):
        return not (step.groups == len(step.weights) > 1 and step.weights.shape[1] == 1)  # Not depthwise.
    return isinstance(step, MatMul)


def signature(step: Step) -> str:
    """Returns a key that is equal for layers that take the same time, so that they are tuned once."""
    held = f" {step.x.storage.element} by {_weights_element(step)}".removeprefix(" float32 by float32")
    if isinstance(step, Conv):
        return f"conv {step.weights.shape} groups={step.groups} rectified={step.rectified} {step.window}{held}"
    return f"matmul {step.x.shape} {step.y.shape}{held}"


def _weights_element(step: Step) -> str:
    return step.held_as if isinstance(step, Conv) else step.operands[1].storage.element


def is_plain(step: Step) -> bool:
    """Returns whether a step is all fp32. Winograd and the skipping of zeros would undo a narrower type's saving."""
    return _weights_element(step) == "float32" and all(view.is_plain for view in (*step.operands, step.y))


def takes_dots(step: Step, traits: Traits) -> bool:
    """Returns whether the device can multiply the layer's bytes as they are, four channels at a time."""
    if not (traits.dot and isinstance(step, Conv) and step.grid and step.grid.zero == 0):
        return False
    return step.x.storage.element == "int8" and aligned(4, [step.x], step.weights.shape[1])


def variants_for(step: Step, traits: Traits, family: Family, batch: int = 1) -> list[Variant]:
    """Returns every variant that can run the step on the device, the best guess first.

    The last variant needs next to no resources.
    """
    found = []
    for winograd in _winograd_order(step, traits, family):
        (groups, rows, columns), depth = _extent(step, winograd), _depth(step, winograd)
        if family == "tiled":
            work = Work(
                groups=groups,
                rows=rows,
                columns=columns,
                steps=depth // 4 if takes_dots(step, traits) else depth,
                items=batch,
                shares_weights=not step.operands[1].storage.item_stride if isinstance(step, MatMul) else True,
                in_half=traits.half_arithmetic and _weights_element(step) == "float16",
            )
            found += [Variant(tile, winograd, parts) for tile, parts in ranked(work, traits)]
            continue
        tiles: list[Tile] = [*_vector_tiles(rows, columns, depth, traits)]
        if not winograd and isinstance(step, Conv) and _can_pair(step, traits):
            at = 0 if _pairing_pays(rows, columns, depth) else len(tiles) - 1
            tiles[at:at] = _paired_tiles(rows, columns, traits)
        if not winograd and isinstance(step, Conv):
            at = 0 if _skipping_pays(step, traits) else len(tiles) - 1
            tiles[at:at] = _sparse_tiles(step, traits)
        found += [Variant(tile, winograd) for tile in tiles]
    return found


def _extent(step: Step, winograd: int) -> tuple[int, int, int]:
    """Returns the groups, rows and columns of a step's matrix product."""
    if not isinstance(step, Conv):
        return step.y.shape[0], step.y.shape[1], step.y.shape[2]
    if winograd:
        height, width = step.window.output
        return (winograd + 2) ** 2, ceil_div(height, winograd) * ceil_div(width, winograd), len(step.weights)
    return step.groups, step.window.pixels, len(step.weights) // step.groups


def _depth(step: Step, winograd: int) -> int:
    if not isinstance(step, Conv):
        return step.x.shape[2]
    return int(step.weights.shape[1] if winograd else step.weights[0].size)


def _winograd_order(step: Step, traits: Traits, family: Family) -> list[int]:
    if not isinstance(step, Conv) or step.groups > 1 or min(step.weights.shape[:2]) < 16 or not is_plain(step):
        return [0]
    window = step.window
    if (window.kernel, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return [0]
    # The transforms pay off over many channels, and the larger weights only when each serves enough tiles.
    if min(step.weights.shape[:2]) < 48 or min(window.output) < (12 if family == "tiled" else 7):
        return [0, 2, 4]
    if min(window.output) >= 12:
        # On a CPU, a small map waits for its weights, which the larger tile makes four times as large.
        return [2, 4, 0] if family == "vector" and traits.vector_width == 16 and window.pixels <= 256 else [4, 2, 0]
    skips = family == "vector" and _sparse_tiles(step, traits) and _skipping_pays(step, traits)
    return [0, 2, 4] if skips else [2, 0, 4]


def _can_pair(step: Conv, traits: Traits) -> bool:
    (columns, depth), window, width = step.weights.shape[:2], step.window, traits.vector_width
    is_pointwise = window == Window(input=window.input, output=window.input)
    fits = 8 * (depth + 16) * max(columns, window.pixels) <= traits.buffer_bytes
    has_shape = step.groups == 1 and depth % width == 0 and min(depth, columns) >= 3 * width and window.pixels >= 16
    return bool(traits.spare_adders and width >= 8 and is_pointwise and is_plain(step) and has_shape and fits)


def _pairing_pays(rows: int, columns: int, depth: int) -> bool:
    """Returns whether a product is large enough for pairs to save more time than balancing its input takes."""
    return rows >= 100 and columns >= 384 and depth >= 192


def _paired_tiles(rows: int, columns: int, traits: Traits) -> list[VectorTile]:
    """Returns the tiles for a paired product, the best first.

    They are smaller than others, since two rows of weights, two inputs and two sums need registers too.
    """
    shapes = [(7, 3), (6, 3), (5, 3), (4, 4), (7, 2)] if traits.vector_width == 16 else [(4, 2), (3, 2)]
    tiles = [VectorTile(min(r, rows), v, traits.vector_width, paired=True) for r, v in shapes]

    def cost(tile: VectorTile) -> float:
        count = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        return count * (tile.rows * tile.vectors + 0.5 * (tile.rows + tile.vectors))

    return sorted(dict.fromkeys(tile for tile in tiles if tile.columns <= columns), key=cost)


def _sparse_tiles(step: Conv, traits: Traits) -> list[SparseTile]:
    (columns, depth), width = step.weights.shape[:2], traits.vector_width
    if not (traits.is_cpu and step.rectified and is_plain(step)) or step.groups > 1 or depth % 4 or columns % width:
        return []
    # Unlike a dense layer, this one cannot be cut to fit the device's largest buffer.
    if 8 * step.weights[0].size * max(columns, step.window.pixels) > traits.buffer_bytes:
        return []
    # Two pixels are zero together more often than four, but load twice the weights for each multiplication.
    shapes = ((2, 4), (4, 3), (4, 2)) if width == 8 else ((4, 4), (4, 3), (4, 2))
    return [SparseTile(rows, vectors, width) for rows, vectors in shapes if vectors * width <= columns]


def _skipping_pays(step: Conv, traits: Traits) -> bool:
    """Returns whether a convolution is faster if it skips zeros.

    Listing the other values costs as much as multiplying them by a few dozen columns. Only AVX2 and AVX-512 have been
    measured, so narrower vectors are left to `tripod tune`.
    """
    fewest_columns = 256 if step.window.kernel == (1, 1) else 128
    return traits.vector_width >= 8 and len(step.weights) >= fewest_columns and step.window.pixels >= 16


def _vector_tiles(rows: int, columns: int, depth: int, traits: Traits) -> list[VectorTile]:
    width = min(traits.vector_width, 1 << columns.bit_length() - 1)
    # AVX-512 and NEON have 32 vector registers, AVX2 has 16. A GPU's work-item should stay small.
    registers = (16 if traits.vector_width == 8 else 32) if traits.is_cpu else 8
    tiles = {
        VectorTile(min(height, rows), vectors, own_width)
        for own_width in {width, max(1, width // 2)}
        for vectors in range(1, min(4, columns // own_width) + 1)
        for height in range(4, 9)  # More rows than this run out of address registers.
        if (min(height, rows) + 1) * vectors < registers
    }

    def cost(tile: VectorTile) -> tuple[float, int, int]:
        count = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        products, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
        # Two FMA units of latency four need eight sums in flight; loads are never quite hidden.
        cycles = count * (max(products, 8, loads) + 0.75 * loads)
        spills = 4 * depth * tile.columns > _PANEL_BYTES and rows > tile.rows
        return cycles * (1.3 if spills else 1), -tile.rows, -tile.width

    return list(dict.fromkeys([*sorted(tiles, key=cost)[:5], VectorTile(1, 1, 1)]))
