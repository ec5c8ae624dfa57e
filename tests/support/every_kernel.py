"""Small graphs that between them launch every kernel. Run as a module, it checks them on the first OpenCL device."""

import itertools
import re
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pyopencl as cl
from onnx import helper

from tests.support import every_tile, opencl
from tests.support.bottleneck import bottleneck
from tests.support.graphs import graph, node, reference
from tripod_backends import ImageInput, Limits, Model
from tripod_backends.opencl import runtime
from tripod_backends.opencl.adapter import OpenClAdapter
from tripod_backends.tolerance import relative_difference, tolerance

SHAPE = (1, 3, 7, 6)


def network():
    rng = np.random.default_rng(0)
    shapes = {
        "w1": (18, 3, 3, 3),
        "w2": (18, 18, 3, 3),
        "narrow": (8, 3, 1, 1),
        "wide": (80, 8, 2, 1),
        "back": (18, 80, 1, 1),
        "w3": (18, 1, 3, 3),
        "w4": (10, 9, 1, 1),
        "w5": (10, 5),
        "gain": (10,),
        "gains": (120,),
    }
    constants = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    constants |= {"tokens": np.array([1, 10, -1]), "pads": np.array([0, 0, 1, 0, 0, 0, 0, 1])}
    constants["long"] = np.array([1, 1, 120])
    constants |= {"wider": np.array([1, 18, 3, 5]), "columns": np.array([3, 1]), "kept": np.arange(3)[:, None] != 1}
    nodes = [
        node("Conv", "x w1", "a", pads=[1] * 4),
        node("Conv", "a w2", "b", pads=[1] * 4),
        node("Conv", "x narrow", "b1"),
        node("Relu", "b1", "b2"),
        node("Conv", "b2 wide", "b3", pads=[1, 0, 0, 0]),
        node("Conv", "b3 back", "b4"),
        node("Add", "a b4", "b5"),
        node("Add", "b5 b", "c"),
        node("Tanh", "c", "d"),
        node("Conv", "d w3", "e", group=18, pads=[1] * 4),
        node("LRN", "e", "f", size=3),
        node("GlobalAveragePool", "f", "g"),
        node("Mul", "f g", "h"),
        node("MaxPool", "h", "i", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("AveragePool", "i", "j", kernel_shape=[2, 2]),
        helper.make_node("Resize", ["j", "", "", "wider"], ["j1"], mode="linear"),
        node("Gather", "j1 columns", "j2", axis=3),
        node("Where", "kept j2 j", "j3"),
        node("Conv", "j3 w4", "k", group=2),
        node("Pad", "k pads", "l"),
        node("Reshape", "l tokens", "m"),
        node("Transpose", "m", "n", perm=[0, 2, 1]),
        node("LayerNormalization", "n gain", "o"),
        node("MatMul", "o m", "p"),
        node("Softmax", "p", "q"),
        node("MatMul", "q o", "r"),
        node("Concat", "r o", "s", axis=1),
        node("MatMul", "s w5", "t"),
        node("Reshape", "t long", "u"),
        node("LayerNormalization", "u gains", "v"),
        node("LogSoftmax", "v", "y"),
    ]
    return graph(nodes, {"x": list(SHAPE)}, {"y": [1, 1, 120]}, constants)


def all_kernels():
    sources = (files("tripod_backends.opencl") / "kernels").iterdir()
    return {name for path in sources for name in re.findall(r"(?m)^kernel[^;{]*?void\s+(\w+)", path.read_text())}


def keep_shadows_true(opened):
    """Oclgrind cuts its record of what is initialised to the length of a host's write, and keeps it after a release.

    So buffers are kept, and uploads go through a kernel.
    """
    allocate, copy, kept = opened.allocate, cl.enqueue_copy, []
    source = "kernel void fill(global uchar *to, global uchar *from, int n) { while (n--) to[n] = from[n]; }"
    fill = cl.Kernel(cl.Program(opened.context, source).build(), "fill")

    def allocate_for_good(size_bytes):
        buffer = allocate(size_bytes)
        kept.append(cl.Buffer.from_int_ptr(buffer.int_ptr))
        return buffer

    def copy_by_kernel(queue, to, values, **options):
        if not (isinstance(to, cl.Buffer) and isinstance(values, np.ndarray)) or values.nbytes == to.size:
            return copy(queue, to, values, **options)
        kept.append(allocate(values.nbytes))
        copy(queue, kept[-1], values)
        return fill(queue, (1,), None, to, kept[-1], np.int32(values.nbytes))

    opened.allocate, cl.enqueue_copy = allocate_for_good, copy_by_kernel


def optimise_gpu_products():
    """Unoptimised, a large tile takes Oclgrind minutes. These passes emit nothing that it cannot run."""
    built = runtime.built
    passes = "cgscc(inline),function(sroa,loop-rotate,loop-unroll,sroa,early-cse,instsimplify,simplifycfg),globaldce"
    command = ["opt-14", f"-passes={passes}", "-inline-threshold=100000", "-use-noalias-intrinsic-during-inlining=0"]

    def optimised(context, source, options):
        program = built(context, source, options)
        if "tiles.cl" not in source:
            return program
        text = subprocess.check_output(["llvm-dis-14"], input=program.binaries[0])
        binary = subprocess.check_output(command, input=re.sub(rb" (optnone|noinline)\b", b"", text))
        return cl.Program(context, context.devices, [binary]).build(["-cl-opt-disable"])

    runtime.built = optimised


def check_network(opened, family, traits=None, **options):
    proto, items = network(), np.random.default_rng(1).standard_normal((2, *SHAPE), np.float32)
    # A simulator takes as long for an idle work-item as for a busy one.
    traits = {"work_items": 8, **(traits or {})}
    found, launches = opencl.run(opened, proto, items, family, channels_last=True, traits=traits, **options)
    allowed = tolerance("fp16") if options.get("half") else 1e-3
    assert relative_difference(found, reference(proto, items)) < allowed, (family, options)
    return opencl.kernels(launches)


def check_bottleneck(opened):
    rng, shape = np.random.default_rng(0), (1, 5, 7, 15)
    proto, items = bottleneck(rng, shape, 8, 5, pads=[1] * 4), rng.standard_normal((2, *shape), np.float32)
    traits = {"is_cpu": True, "compute_units": 1, "vector_width": 4}
    found, launches = opencl.run(opened, proto, items, channels_last=True, traits=traits)
    assert relative_difference(found, reference(proto, items)) < 1e-3
    return opencl.kernels(launches)


def check_pairs(opened):
    rng = np.random.default_rng(0)
    proto = graph(
        [node("MatMul", "x w", "y")], {"x": [1, 17, 32]}, {"y": None}, {"w": rng.random((32, 27), np.float32)}
    )
    items, traits = rng.standard_normal((2, 1, 17, 32), np.float32), {"spare_adders": True, "vector_width": 8}
    found, launches = opencl.run(opened, proto, items, traits=traits, pairs=True)
    assert relative_difference(found, reference(proto, items)) < 1e-3
    return opencl.kernels(launches)


def check_every_kernel(adapter, path):
    proto, launched = network(), {"probe", *check_bottleneck(adapter.runtime), *check_pairs(adapter.runtime)}
    launched |= check_network(adapter.runtime, "vector", {"vector_width": 8}, sparse=4)
    for family, side in [("vector", 4), ("tiled", 2)]:
        launched |= check_network(adapter.runtime, family, side=side, sparse=3)
    for tile, kind in every_tile.IN_MINIATURE:
        launched |= opencl.kernels(every_tile.check(adapter.runtime, tile, kind))
    with open(path, "wb") as file:
        file.write(proto.SerializeToString())
    image = ImageInput(name="x", height=7, width=6, scale=(0.01,), bias=(-1,), bgr=True)
    session = adapter.load(Model(name="pixels", input=image, outputs=120, onnx_path=path, fixed_batch=1, max_batch=2))
    pixels = image.sample(2)
    assert relative_difference(session.run(pixels), reference(proto, image.tensor(pixels)[:, None])) < 1e-3
    # The whole network as one kernel is for PoCL alone.
    assert all_kernels() - launched == {"normalise", "network"}, all_kernels() - launched


def main(path=None):
    """Without a path for its model, it checks every tile and number format instead."""
    adapter = OpenClAdapter.open("opencl", Limits())
    print(adapter.device.name, adapter.runtime.traits.local_bytes)
    keep_shadows_true(adapter.runtime)
    optimise_gpu_products()
    if path:
        check_every_kernel(adapter, path)
    else:
        check_network(adapter.runtime, "tiled", side=4)
        for family in ("vector", "tiled"):
            check_network(adapter.runtime, family, half=True)
        for tile, kind in itertools.product(every_tile.TILES, every_tile.KINDS):
            every_tile.check(adapter.runtime, tile, kind)


if __name__ == "__main__":
    main(*sys.argv[1:])
