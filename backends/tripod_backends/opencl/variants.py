"""The ways to run a convolution or matrix product, and the rules that rank them. Needs no device."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from tripod_backends.graph.steps import Conv, MatMul, Step
from tripod_backends.opencl.launch import Traits, ceil_div

Family = Literal["vector", "tiled"]

# A block of weights larger than this does not stay in a core's cache from one tile to the next.
_PANEL_BYTES = 900 << 10


@dataclass(frozen=True, slots=True)
class VectorTile:
    """One work-item's share in `product_vector.cl`."""

    rows: int
    vectors: int
    width: int

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    def __str__(self) -> str:
        return f"vector {self.rows}x{self.vectors}x{self.width}"


@dataclass(frozen=True, slots=True)
class LocalTile:
    """One work-group's share in `product_tiled.cl`."""

    lanes_down: int
    lanes_across: int
    rows_each: int
    slice: int

    @property
    def rows(self) -> int:
        return self.lanes_down * self.rows_each

    @property
    def columns(self) -> int:
        return self.lanes_across * 4

    @property
    def work_items(self) -> int:
        return self.lanes_down * self.lanes_across

    @property
    def local_bytes(self) -> int:
        return 4 * self.slice * (self.rows + 4 + self.columns)

    def __str__(self) -> str:
        return f"tiled {self.rows}x{self.columns}x{self.slice}"


@dataclass(frozen=True, slots=True)
class SparseTile:
    """What `product_sparse.cl` holds in registers."""

    vectors: int
    width: int
    rows: ClassVar[int] = 4

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    def __str__(self) -> str:
        return f"sparse {self.rows}x{self.vectors}x{self.width}"


Tile = VectorTile | LocalTile | SparseTile


@dataclass(frozen=True, slots=True)
class Variant:
    """`winograd` is the side of its output tile, or 0 for a direct convolution."""

    tile: Tile
    winograd: int = 0

    @property
    def spends_memory(self) -> bool:
        """It is faster at the price of larger weights or a buffer between its launches."""
        return bool(self.winograd) or isinstance(self.tile, SparseTile)

    def __str__(self) -> str:
        return f"{self.tile}, winograd {self.winograd}" if self.winograd else str(self.tile)


# Largest first. In each, the work-items divide evenly over both loads.
LOCAL_TILES = (
    LocalTile(16, 16, 8, 16),
    LocalTile(16, 16, 4, 16),
    LocalTile(8, 16, 4, 16),
    LocalTile(8, 8, 4, 16),
    LocalTile(4, 16, 2, 16),
    LocalTile(4, 4, 4, 8),
    LocalTile(2, 4, 4, 4),
)


def is_product(step: Step) -> bool:
    if isinstance(step, Conv):
        return not (step.groups == len(step.weights) > 1 and step.weights.shape[1] == 1)  # Not depthwise.
    return isinstance(step, MatMul)


def signature(step: Step) -> str:
    """Layers with one signature take the same time, so they are tuned once."""
    if isinstance(step, Conv):
        return f"conv {step.weights.shape} groups={step.groups} rectified={step.rectified} {step.window}"
    return f"matmul {step.x.shape} {step.y.shape}"


def fits(tile: Tile, traits: Traits) -> bool:
    return not isinstance(tile, LocalTile) or (
        tile.work_items <= traits.work_items and tile.local_bytes <= traits.local_bytes
    )


def variants_for(step: Step, traits: Traits, family: Family) -> list[Variant]:
    """Everything that can run the step on the device, best guess first. The last needs next to no resources."""
    found = []
    for winograd in _winograd_order(step, traits):
        groups, rows, columns = _extent(step, winograd)
        tiles: list[Tile] = [*(_local_tiles(groups, rows, columns, traits) if family == "tiled" else [])]
        tiles += _vector_tiles(rows, columns, _depth(step, winograd), traits)
        if family == "vector" and not winograd and isinstance(step, Conv):
            at = 0 if _skipping_pays(step, traits) else len(tiles) - 1
            tiles[at:at] = _sparse_tiles(step, traits)
        found += [Variant(tile, winograd) for tile in tiles if fits(tile, traits)]
    return found


def _extent(step: Step, winograd: int) -> tuple[int, int, int]:
    """The groups, rows and columns of the matrix product."""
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


def _winograd_order(step: Step, traits: Traits) -> list[int]:
    if not isinstance(step, Conv) or step.groups > 1 or min(step.weights.shape[:2]) < 16:
        return [0]
    window = step.window
    if (window.kernel, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return [0]
    # The transforms pay off over many channels, and the larger weights only when each serves enough tiles.
    # No GPU has been measured, so there it is left to `tripod tune`.
    if not traits.is_cpu or min(step.weights.shape[:2]) < 48 or min(window.output) < 7:
        return [0, 2, 4]
    return [4, 2, 0] if min(window.output) >= 12 else [2, 0, 4]


def _sparse_tiles(step: Conv, traits: Traits) -> list[SparseTile]:
    (columns, depth), width = step.weights.shape[:2], traits.vector_width
    if not (traits.is_cpu and step.rectified) or step.groups > 1 or depth % 4 or columns % width:
        return []
    # Unlike a dense layer, this one cannot be cut to fit the device's largest buffer.
    if 8 * step.weights[0].size * max(columns, step.window.pixels) > traits.buffer_bytes:
        return []
    # Long panels are made narrower, so that one and the next fit in the cache together.
    order = (2, 3) if step.weights[0].size >= 2048 else (3, 2)
    return [
        SparseTile(vectors, width) for vectors in ((4, *order) if width != 8 else order) if vectors * width <= columns
    ]


def _skipping_pays(step: Conv, traits: Traits) -> bool:
    """Listing the values costs as much as multiplying them by a few dozen columns.

    Only AVX2 and AVX-512 have been measured, so with narrower vectors it is left to `tripod tune`.
    """
    fewest_columns = 256 if step.window.kernel == (1, 1) else 128
    return traits.vector_width >= 8 and len(step.weights) >= fewest_columns and step.window.pixels >= 16


def _local_tiles(groups: int, rows: int, columns: int, traits: Traits) -> list[LocalTile]:
    def cost(tile: LocalTile) -> float:
        count = groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        # A device with too few work-groups idles, so it takes as long as if it had enough.
        work = max(count, 2 * traits.compute_units) * tile.rows * tile.columns
        loads_per_product = 1 / tile.rows + 1 / tile.columns
        return work * (1 + 32 * loads_per_product) * max(1, 64 / tile.work_items)

    return sorted(LOCAL_TILES, key=cost)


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
