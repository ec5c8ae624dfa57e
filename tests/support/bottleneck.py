"""An inverted residual block, as MobileNets have."""

import numpy as np

from tests.support.graphs import graph, node


def bottleneck(rng, shape, inner, outputs, *, expands=True, projects=True, kernel=(3, 3), **window):
    """It adds its input where the shapes allow. Without `expands`, `inner` must be the input's channels."""
    shapes = {"e": (inner, shape[1], 1, 1), "eb": inner, "d": (inner, 1, *kernel), "db": inner}
    shapes |= {"p": (outputs, inner, 1, 1), "pb": outputs}
    constants = {name: rng.standard_normal(size, np.float32) for name, size in shapes.items()}
    nodes = [node("Conv", "x e eb", "a"), node("HardSwish", "a", "b")] if expands else [node("Identity", "x", "b")]
    nodes += [node("Conv", "b d db", "c", group=inner, **window), node("Relu", "c", "f")]
    nodes.append(node("Conv", "f p pb", "g") if projects else node("Identity", "f", "g"))
    adds = projects and outputs == shape[1] and (kernel, window) == ((3, 3), {"pads": [1] * 4})
    nodes.append(node("Add", "g x", "y") if adds else node("Identity", "g", "y"))
    used = {name for each in nodes for name in each.input}
    return graph(nodes, {"x": list(shape)}, {"y": None}, {k: v for k, v in constants.items() if k in used})
