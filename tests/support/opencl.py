"""Runs any graph on OpenCL, with guard regions round every buffer."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import pyopencl as cl

from tripod_backends.budget import Budget
from tripod_backends.graph.halving import halved
from tripod_backends.graph.lowering import lower
from tripod_backends.graph.quantised import spell_out
from tripod_backends.graph.static import specialise
from tripod_backends.graph.steps import Conv
from tripod_backends.opencl.discovery import inventory
from tripod_backends.opencl.executable import Executable
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import Policy, schedule
from tripod_backends.opencl.tiles import GroupTile
from tripod_backends.opencl.variants import SparseTile, Variant, takes_dots
from tripod_backends.opencl.vendors import traits_of

# These bytes are a NaN both as floats and as halves.
GUARD = np.full(4096, 255, np.uint8)


class Guarded(Runtime):
    """A stray write changes a guard. A stray read that matters, or a read of what was never written, gives NaN."""

    def __init__(self):
        self.wholes = []
        super().__init__(next(iter(inventory().values())), Budget("opencl:0", 1 << 32))
        self._queue = cl.CommandQueue(self.context)

    def allocate(self, size_bytes):
        filling = np.full(size_bytes + 2 * len(GUARD), 255, np.uint8)
        self.wholes.append(
            cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=filling)
        )
        return self.wholes[-1].get_sub_region(GUARD.nbytes, size_bytes)

    def check_guards(self):
        while self.wholes:
            whole = self.wholes.pop()
            content = np.empty(whole.size, np.uint8)
            cl.enqueue_copy(self._queue, content, whole)
            assert content[: len(GUARD)].tobytes() == content[-len(GUARD) :].tobytes() == GUARD.tobytes()


@dataclass(frozen=True, kw_only=True)
class Forced(Policy):
    """Takes the wished variant wherever a layer can.

    `side` is Winograd's, `sparse` the number of vectors in the sparse tile, and `split` divides the sum of `tile`.
    `pairs` multiplies channels in pairs.
    """

    side: int = 0
    sparse: int | None = None
    tile: GroupTile | None = None
    split: bool = False
    pairs: bool = False

    def batches(self, max_items):
        return [max_items]

    def choose(self, step, batch):
        if self.tile:
            steps = step.weights[0].size if isinstance(step, Conv) else step.x.shape[2]
            slices = -(-steps // (self.tile.slice * (4 if takes_dots(step, self.traits) else 1)))
            divisors = (parts for parts in range(2, slices + 1) if slices % parts == 0)
            return Variant(self.tile, parts=next(divisors, 1) if self.split else 1)
        offered = self.allowed(step, batch)
        wanted = [each for each in offered if isinstance(each.tile, SparseTile) and each.tile.vectors == self.sparse]
        wanted += [each for each in offered if self.pairs and getattr(each.tile, "paired", False)]
        return next(iter([*wanted, *(each for each in offered if each.winograd == self.side), *offered]))


def run(runtime, proto, items, family="vector", channels_last=False, half=False, traits=None, **options):
    """`items` is a stack of the graph's inputs. Returns the outputs, flattened, and the launches that made them.

    `traits` changes the device's, and `options` are `Forced`'s. Only the largest plan is built.
    """
    spell_out(proto := copy.deepcopy(proto))
    program = lower(specialise(proto, items.shape[1:]), (0, 2, 3, 1) if channels_last else None)
    policy = Forced(traits=replace(runtime.traits, **traits or {}), family=family, **options)
    planned = schedule(halved(program) if half else program, policy, None, len(items))
    executable = Executable(runtime, "test", planned, len(items))
    try:
        output = executable.run(np.moveaxis(items, 2, -1) if channels_last else items, len(items))
        if isinstance(runtime, Guarded):
            runtime.check_guards()
    finally:
        executable.close()
    return output, planned.launches


def kernels(launches):
    return {launch.kernel for launch in launches}


def pose_as_gpu(monkeypatch, **changes):
    """The host's code for GPUs then runs, on the real driver."""

    def posing(device):
        return replace(traits_of(device), **{"is_cpu": False, "vector_width": 4, **changes})

    monkeypatch.setattr("tripod_backends.opencl.runtime.traits_of", posing)
