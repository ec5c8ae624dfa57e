"""One OpenCL context: builds kernels, counts every buffer, and translates the driver's errors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyopencl as cl

from tripod_backends.budget import Budget
from tripod_backends.errors import DeviceLost, InferenceFailed, OutOfMemory, Unavailable, brief
from tripod_backends.opencl.binaries import built
from tripod_backends.opencl.launch import Defines
from tripod_backends.opencl.sources import build_options, kernel_source
from tripod_backends.opencl.vendors import traits_of


class Runtime:
    def __init__(self, device: cl.Device, budget: Budget) -> None:
        self.device = device
        self.budget = budget
        self._programs: dict[tuple[str, ...], cl.Program] = {}
        try:
            self.traits = traits_of(device)
            self.context = cl.Context([device])
            self.prove()
        except (cl.Error, DeviceLost, OSError) as error:
            raise Unavailable(
                f"{device.name} is listed but cannot run a kernel ({brief(error)}); "
                "update its driver, and check that the cache folder (XDG_CACHE_HOME) is writable"
            ) from error

    def kernel(self, file: str, name: str, defines: Defines) -> cl.Kernel:
        """Returns a new kernel object for each caller, since a kernel's arguments cannot be shared between threads."""
        options = build_options(defines)
        key = (file, *options)
        if key not in self._programs:
            if self.device.platform.name == "Oclgrind":  # It cannot run all that its own optimiser and inliner emit.
                options += ["-cl-opt-disable", "-DINLINE=static"]
            self._programs[key] = self.build(kernel_source(file), options)
        return cl.Kernel(self._programs[key], name)

    def build(self, source: str, options: list[str]) -> cl.Program:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # Some drivers write a log for every good build.
            return built(self.context, source, options)

    def allocate(self, size_bytes: int) -> cl.Buffer:
        """Allocates a buffer, whose bytes the caller has already reserved in the budget."""
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size_bytes)

    def prove(self) -> None:
        values = np.arange(8, dtype=np.float32)
        try:
            queue = cl.CommandQueue(self.context)
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
            kernel = self.kernel("probe", "probe", {"WIDTH": 1})
            kernel.set_arg(0, buffer)
            cl.enqueue_nd_range_kernel(queue, kernel, values.shape, (1,))
            cl.enqueue_copy(queue, values, buffer)
        except cl.Error as error:
            raise DeviceLost(f"a test kernel failed: {brief(error)}") from error
        if not np.array_equal(values, np.arange(8) ** 2):
            raise DeviceLost("a test kernel gave wrong results")

    @contextmanager
    def translated(self, doing: str) -> Iterator[None]:
        """Translates the driver's errors into Tripod's.

        OUT_OF_RESOURCES can mean a full card, a launch that is too large or a dead context, so the context is tested.
        """
        try:
            yield
        except cl.Error as error:
            cause = f"{self.budget.device_id} failed {doing}: {brief(error)}"
            try:
                self.prove()
            except DeviceLost as lost:
                raise DeviceLost(f"{cause}, and its context is dead") from lost
            if isinstance(error, cl.MemoryError) or "OUT_OF_" in str(error):
                raise OutOfMemory(f"{cause}; lower --max-batch, or free memory on the device") from error
            raise InferenceFailed(f"{cause}; update the driver, or use another device") from error
