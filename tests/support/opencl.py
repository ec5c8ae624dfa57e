"""Runs any graph on OpenCL, with guard regions round every buffer."""

import numpy as np
import pyopencl as cl

from tripod_backends.budget import Budget
from tripod_backends.graph.lowering import lower
from tripod_backends.graph.static import specialise
from tripod_backends.opencl.compiler import compile_program
from tripod_backends.opencl.discovery import inventory
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import Policy
from tripod_backends.opencl.variants import SparseTile, variants_for

GUARD = np.full(1024, np.nan, np.float32)


class Guarded(Runtime):
    """A stray write changes a guard. A stray read that matters, or a read of what was never written, gives NaN."""

    def __init__(self):
        self.wholes = []
        super().__init__(next(iter(inventory().values())), Budget("opencl:0", 1 << 32))
        self._queue = cl.CommandQueue(self.context)

    def allocate(self, size_bytes):
        filling = np.full(size_bytes // 4 + 2 * len(GUARD), np.nan, np.float32)
        self.wholes.append(
            cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=filling)
        )
        return self.wholes[-1].get_sub_region(GUARD.nbytes, size_bytes)

    def check_guards(self):
        while self.wholes:
            whole = self.wholes.pop()
            content = np.empty(whole.size // 4, np.float32)
            cl.enqueue_copy(self._queue, content, whole)
            assert content[: len(GUARD)].tobytes() == content[-len(GUARD) :].tobytes() == GUARD.tobytes()


def run(runtime, proto, items, family="vector", winograd=0, channels_last=False, sparse=None):
    """`items` is a stack of the graph's inputs. Returns the outputs, flattened, and the kernels that ran.

    `sparse` is the number of vectors in the sparse tile, for the layers that can have one.
    """

    class Forced(Policy):
        def choose(self, step, batch):
            offered = variants_for(step, self.traits, self.family, batch)
            wanted = [each for each in offered if isinstance(each.tile, SparseTile) and each.tile.vectors == sparse]
            wanted += [each for each in offered if each.winograd == winograd]
            return next((each for each in wanted if each.tile not in self.refused), None) or super().choose(step, batch)

    program = lower(specialise(proto, items.shape[1:]), (0, 2, 3, 1) if channels_last else None)
    policy = Forced(traits=runtime.traits, family=family)
    compiled = compile_program(runtime, "test", program, policy, max_items=len(items))
    try:
        output = compiled.executable.run(np.moveaxis(items, 2, -1) if channels_last else items, len(items))
        if isinstance(runtime, Guarded):
            runtime.check_guards()
    finally:
        compiled.executable.close()
    return output, {launch.kernel for launch in compiled.schedule.launches}
