"""A small graph in every number format, whose layers take a GPU tile through each of its paths."""

import numpy as np

from tests.support import opencl
from tests.support.graphs import graph, node, reference
from tests.support.quantised import Quantised, exact_reference
from tripod_backends.opencl import tiles
from tripod_backends.tolerance import relative_difference, tolerance

TILES = [
    *tiles.TILED,
    *(tile for group in tiles.SHUFFLED.values() for tile in group),
    *tiles.SHUFFLED_HALVES,
    *tiles.DIRECT,
    tiles.MATRIX_VECTOR,
    tiles.SMALLEST,
]
IN_MINIATURE = [(tiles.GroupTile("tiled", 2, 4, 4, 1, 4), "dots"), (tiles.SHUFFLED[8][-1], "fp16")]
KINDS = ["fp32", "fp16", "int8", "dots"]
SHAPE = (1, 16, 3, 4)


def network(quantised):
    """An aligned, padded layer with a residual, one ragged in depth and columns, and a product of two tensors."""
    rng = np.random.default_rng(0)
    height = 4 if quantised else 2  # Dot products take four steps at once, and a split needs two slices.
    shapes = {"w1": (16, 16, height, 2), "b1": (16,), "w2": (18, 8, 1, 3), "b2": (18,)}
    constants = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    made = Quantised(constants | {"rows": np.array([1, 18, 3])}, enabled=quantised)
    made.rounded("x", "in", 0.04, 120)
    made.nodes.append(node("Conv", f"in {made.weights('w1')} b1", "a", pads=[height // 2, 0, height // 2 - 1, 1]))
    made.nodes += [node("Add", "a in", "b"), node("Relu", "b", "c")]
    made.rounded("c", "d", 0.03, 5)
    made.nodes.append(node("Conv", f"d {made.weights('w2')} b2", "e", group=2, strides=[1, 3]))
    made.rounded("e", "f", 0.03, 128)
    made.nodes += [
        node("Reshape", "f rows", "g"),
        node("Transpose", "g", "h", perm=[0, 2, 1]),
        node("MatMul", "g h", "y"),
    ]
    return graph(made.nodes, {"x": list(SHAPE)}, {"y": [1, 18, 18]}, made.constants)


def check(runtime, tile, kind):
    """Uses the device's own sub-groups, dot products and half arithmetic where it has them. Returns the launches."""
    quantised, own, launches = kind in ("int8", "dots"), runtime.traits, []
    proto, items = network(quantised), np.random.default_rng(1).standard_normal((3, *SHAPE), np.float32)
    traits = {"sub_groups": own.sub_groups or "plain", "dot": (own.dot or "plain") if kind == "dots" else ""}
    expected = (exact_reference if quantised else reference)(proto, items)
    for split in (False, True):
        options = {"half": kind == "fp16", "traits": traits, "tile": tile, "split": split}
        found, made = opencl.run(runtime, proto, items, "tiled", channels_last=True, **options)
        # A sum in another order can round the other way, which moves a value by one of its 256 steps.
        allowed = 0.01 if quantised else tolerance("fp16") if kind == "fp16" else 1e-4
        assert relative_difference(found, expected) < allowed, (str(tile), kind, split)
        launches += made
    assert {f"product_{tile.kernel}", "sum_parts"} <= opencl.kernels(launches)
    wanted = {"fp32": "float", "fp16": "half", "int8": "char", "dots": "int"}[kind]
    assert [each.defines["W_TYPE"] for each in launches if each.flops][:2] == [wanted] * 2
    return launches


if __name__ == "__main__":  # For Intel's CPU runtime, which takes minutes to build a large tile.
    guarded = opencl.Guarded()
    for case in [
        *IN_MINIATURE[:1],
        (tiles.SHUFFLED[8][-1], "fp32"),
        (tiles.SHUFFLED_HALVES[-1], "fp16"),
        (tiles.DIRECT[-1], "fp16"),
    ]:
        check(guarded, *case)
