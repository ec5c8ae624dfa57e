"""The few kinds of work that every supported operator comes down to. A step describes one item of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from tripod_backends.graph.ir import NO_ACTIVATION, Activation, Array, Grid
from tripod_backends.graph.views import Element, Storage, View

Pair = tuple[int, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Window:
    """A sliding window; each pair is (down, across)."""

    input: Pair
    output: Pair
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)

    @property
    def padded(self) -> bool:
        return any(self.before) or any(self.after)

    @property
    def pixels(self) -> int:
        return self.output[0] * self.output[1]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Step:
    layer: str
    x: View
    y: View

    @property
    def operands(self) -> list[View]:
        values = (getattr(self, field.name) for field in fields(self) if field.name != "y")
        return [value for value in values if isinstance(value, View)]

    def moved(self, homes: Mapping[Storage, Storage]) -> Self:
        """Returns a copy of the step with each storage in `homes` replaced by its new one."""
        views = {field.name: view for field in fields(self) if isinstance(view := getattr(self, field.name), View)}
        changes: dict[str, Any] = {
            name: replace(view, storage=homes[view.storage]) for name, view in views.items() if view.storage in homes
        }
        return replace(self, **changes)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Map(Step):
    """y = activation(op(x, b) + c), over views of one shape with any strides.

    A comparison gives 1 or 0. The `op` where is different: it gives b where x is not 0, and c elsewhere.
    """

    op: str = "copy"
    b: View | None = None
    c: View | None = None
    activation: Activation = NO_ACTIVATION


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Conv(Step):
    """Convolution of dense channels-last data. A linear layer is a 1 x 1 one. Weights are [out, in, down, across].

    `rectified` says that `x` comes from a ReLU, so that much of it will be zero. It is a hint and changes no result.
    `held_as` is how the weights are best kept on the device; for int8, `grid` gives the integers.
    """

    window: Window
    weights: Array
    bias: Array
    groups: int = 1
    rectified: bool = False
    held_as: Element = "float32"
    grid: Grid | None = None
    residual: View | None = None
    activation: Activation = NO_ACTIVATION


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class MatMul(Step):
    """A product of [groups, rows, depth] and [groups, depth, columns]. The last axis of each is contiguous."""

    b: View


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Attention(Step):
    """y = softmax(scale * x @ keys.T + mask) @ values, over views of [..., rows, depth] with any strides."""

    keys: View
    values: View
    scale: float
    mask: Array | None


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Pool(Step):
    """Pooling of dense channels-last data. `op` is max, mean or mean_with_padding."""

    op: str
    window: Window


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Reduce(Step):
    """A reduction of dense [outer, count, inner] to [outer, inner]. `op` is sum, mean, max, min or l2."""

    op: str
    count: int
    inner: int


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Resample(Step):
    """A resampling of dense [outer, count, inner] to [outer, results, inner].

    Each result is a weighted sum of a few `positions` of the middle axis. Those and `weights` are [results, taps].
    """

    count: int
    inner: int
    positions: Array
    weights: Array


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Softmax(Step):
    """A softmax over each dense row of `count` values."""

    count: int
    log: bool


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class LayerNorm(Step):
    """A layer normalisation over each dense row of as many values as `scale` has."""

    scale: Array
    shift: Array
    epsilon: float


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Lrn(Step):
    """Local response normalisation across `size` channels of dense channels-last data."""

    size: int
    alpha: float
    beta: float
    bias: float
