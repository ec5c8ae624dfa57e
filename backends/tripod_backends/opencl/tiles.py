"""The tiles of the GPU products, and a model of their cost that ranks them. Needs no device."""

from dataclasses import dataclass
from typing import Literal

from tripod_backends.opencl.launch import Traits, ceil_div

# Costs are in the time that one compute unit takes for one multiply-add. They are estimates, which tuning corrects.
_PARTIAL_SUM = 64
_GLOBAL_LOAD = 16
_CACHED_LOAD = 4
_LOCAL_LOAD = 1.5
_LAUNCH = 400_000
# A compute unit hides its waits only with this many work-items.
_BUSY_WORK_ITEMS = 256
# A product with more multiply-adds than this must give every compute unit a work-group.
_WORTH_SPREADING = 1 << 20
_PARTS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 32)


@dataclass(frozen=True, slots=True)
class GroupTile:
    """One work-group's share in `product_<kernel>.cl`, in the terms of `tiles.cl`."""

    kernel: Literal["tiled", "shuffled", "direct"]
    lanes_down: int
    lanes_across: int
    rows_each: int
    vectors: int
    slice: int

    @property
    def rows(self) -> int:
        return self.lanes_down * self.rows_each

    @property
    def columns(self) -> int:
        return self.lanes_across * self.vectors * 4

    @property
    def work_items(self) -> int:
        return self.lanes_down * self.lanes_across

    @property
    def local_bytes(self) -> int:
        return 4 * self.slice * (self.rows + 4 + self.columns) if self.kernel == "tiled" else 0

    def __str__(self) -> str:
        return f"{self.kernel} {self.rows}x{self.columns}x{self.slice} by {self.rows_each}x{4 * self.vectors}"


# In each, the work-items divide evenly over the loads of a slice.
TILED = (
    GroupTile("tiled", 16, 16, 8, 2, 16),
    GroupTile("tiled", 16, 8, 8, 2, 16),
    GroupTile("tiled", 8, 16, 8, 2, 16),
    GroupTile("tiled", 8, 16, 8, 1, 16),
    GroupTile("tiled", 16, 8, 8, 1, 16),
    GroupTile("tiled", 8, 16, 4, 1, 16),
    GroupTile("tiled", 16, 8, 4, 1, 16),
    GroupTile("tiled", 8, 8, 4, 1, 16),
    GroupTile("tiled", 4, 16, 4, 1, 16),
)
# A sub-group is as wide as the hardware, which leaves each work-item 128 registers; 64 sums would sometimes spill.
SHUFFLED = {
    8: (
        GroupTile("shuffled", 8, 8, 12, 1, 8),
        GroupTile("shuffled", 4, 8, 12, 1, 8),
        GroupTile("shuffled", 4, 8, 8, 1, 8),
        GroupTile("shuffled", 1, 8, 8, 1, 8),
    ),
    16: (GroupTile("shuffled", 8, 16, 8, 1, 8), GroupTile("shuffled", 2, 16, 8, 1, 8)),
}
# Halves take twice the width.
SHUFFLED_HALVES = (GroupTile("shuffled", 8, 16, 4, 1, 16), GroupTile("shuffled", 2, 16, 4, 1, 16))
DIRECT = (
    GroupTile("direct", 8, 8, 4, 2, 4),
    GroupTile("direct", 4, 16, 4, 1, 4),
    GroupTile("direct", 16, 4, 4, 1, 4),
    GroupTile("direct", 2, 4, 4, 1, 4),
)
MATRIX_VECTOR = GroupTile("direct", 1, 64, 1, 1, 8)
SMALLEST = GroupTile("direct", 1, 1, 1, 1, 4)


@dataclass(frozen=True, slots=True, kw_only=True)
class Work:
    """The size of a product: for each of `items` and `groups`, [rows, steps] times [steps, columns]."""

    groups: int
    rows: int
    columns: int
    steps: int
    items: int
    shares_weights: bool
    in_half: bool = False

    def work_groups(self, tile: GroupTile, parts: int) -> int:
        if self.shares_weights:
            down = ceil_div(self.items * self.rows, tile.rows)
        else:
            down = self.items * ceil_div(self.rows, tile.rows)
        return down * ceil_div(self.columns, tile.columns) * self.groups * parts


def ranked(work: Work, traits: Traits) -> list[tuple[GroupTile, int]]:
    """Returns the tiles that suit the device, the best first.

    Each is listed with its best number of parts, and also with one part.
    """
    spreads = work.items * work.groups * work.rows * work.columns * work.steps >= _WORTH_SPREADING

    def rank(option: tuple[GroupTile, int]) -> tuple[bool, float]:
        return spreads and work.work_groups(*option) < traits.compute_units, _cost(work, *option, traits)

    tiles = [tile for tile in _offered(work, traits) if _fits(tile, traits)]
    split = [min(((tile, parts) for parts in _parts(work, tile)), key=rank) for tile in tiles]
    options = dict.fromkeys([*split, *((tile, 1) for tile in tiles)])
    return [*sorted(options, key=rank), (SMALLEST, 1)]


def _offered(work: Work, traits: Traits) -> list[GroupTile]:
    # With one slice there is no loop, and compilers then hold all of it in registers beside the sums.
    tiled = [tile for tile in TILED if work.steps > tile.slice or tile.vectors == 1]
    tiles = [*(tiled if traits.local_memory else ()), *DIRECT, MATRIX_VECTOR]
    if not traits.sub_groups:
        return tiles
    # Intel's compiler runs other kernels 16 wide where it can, and 4 x 4 sums are all that it then has registers for.
    shuffled = SHUFFLED_HALVES if work.in_half else SHUFFLED[traits.sub_group_width]
    return [*shuffled, *(tile for tile in tiles if tile.rows_each * tile.vectors <= 4)]


def _fits(tile: GroupTile, traits: Traits) -> bool:
    return tile.work_items <= traits.work_items and tile.local_bytes <= traits.local_bytes


def _parts(work: Work, tile: GroupTile) -> list[int]:
    slices = ceil_div(work.steps, tile.slice)
    return [parts for parts in _PARTS if slices % parts == 0 and (parts == 1 or work.steps // parts >= 32)]


def _cost(work: Work, tile: GroupTile, parts: int, traits: Traits) -> float:
    """Estimates a tile's time, as that of the compute unit that has the most work-groups."""
    own_rows, own_columns, products = tile.rows_each, 4 * tile.vectors, tile.rows * tile.columns
    inner_loads = {
        "tiled": _LOCAL_LOAD * (own_rows + own_columns),
        "shuffled": _LOCAL_LOAD * own_columns,
        "direct": _CACHED_LOAD * (own_rows + own_columns),
    }[tile.kernel]
    step = products + tile.work_items * inner_loads + _GLOBAL_LOAD * (tile.rows + tile.columns)
    # Starting and storing take about as long as two slices.
    steps = ceil_div(work.steps, tile.slice) * tile.slice / parts + 32
    each_unit = ceil_div(work.work_groups(tile, parts), traits.compute_units)
    idle = max(1, _BUSY_WORK_ITEMS / (each_unit * tile.work_items)) ** 0.5
    narrow = 1 if tile.kernel == "shuffled" else max(1, 64 / tile.work_items) * (1.4 if traits.sub_groups else 1)
    results = work.items * work.groups * work.rows * work.columns
    joining = _LAUNCH + _PARTIAL_SUM * parts * results / traits.compute_units if parts > 1 else 0
    return float(each_unit * steps * step * idle * narrow + joining)
