"""The geometry of convolutions and pools."""

from collections.abc import Sequence

from tripod_backends.graph.ir import Node, Shape
from tripod_backends.graph.lowering.builder import Unsupported
from tripod_backends.graph.steps import Pair, Window


def window_of(node: Node, before: Shape, after: Shape, kernel: Sequence[int]) -> Window:
    """Returns the window that takes a tensor of shape `before` to `after`.

    A tensor with one spatial axis counts as an image that is one pixel high.
    """
    rank = len(before) - 2
    if rank > 2:
        raise Unsupported(f"{rank} spatial dimensions")
    strides, dilations = node.attributes.get("strides", [1] * rank), node.attributes.get("dilations", [1] * rank)
    pads = node.attributes.get("pads", [0] * 2 * rank)
    if (mode := node.attributes.get("auto_pad", "")).startswith("SAME"):
        totals = [
            max(0, (after[2 + axis] - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 - before[2 + axis])
            for axis in range(rank)
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if mode == "SAME_UPPER" else more + less
    return Window(
        input=_pair(before[2:], 1),
        output=_pair(after[2:], 1),
        kernel=_pair(kernel, 1),
        stride=_pair(strides, 1),
        dilation=_pair(dilations, 1),
        before=_pair(pads[:rank], 0),
        after=_pair(pads[rank:], 0),
    )


def _pair(values: Sequence[int], missing: int) -> Pair:
    return values[0] if len(values) == 2 else missing, values[-1]
