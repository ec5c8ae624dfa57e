"""One OpenCL context: builds kernels, counts every buffer, and translates the driver's errors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files

import numpy as np
import pyopencl as cl

from tripod_backends.budget import Budget
from tripod_backends.errors import DeviceLost, InferenceFailed, OutOfMemory, Unavailable, brief
from tripod_backends.opencl.discovery import kind_of
from tripod_backends.opencl.launch import Defines, Traits

# The kernels index with 32-bit integers.
_ADDRESSABLE_BYTES = 4 * (2**31 - 1)


@cache
def kernel_source(file: str) -> str:
    folder = files(__package__) / "kernels"
    return (folder / "common.cl").read_text() + "\n#line 1\n" + (folder / f"{file}.cl").read_text()


def traits_of(device: cl.Device) -> Traits:
    is_cpu = kind_of(device) == "cpu"
    native = device.native_vector_width_float
    return Traits(
        is_cpu=is_cpu,
        vector_width=native if is_cpu and native in (4, 8, 16) else 4,
        compute_units=device.max_compute_units,
        work_items=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        buffer_bytes=min(device.max_mem_alloc_size, _ADDRESSABLE_BYTES),
    )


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
        """A kernel object of the caller's own, since its arguments cannot be shared between threads."""
        options = [f"-D{key}={_literal(value)}" for key, value in sorted(defines.items())]
        key = (file, *options)
        if key not in self._programs:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)  # Some drivers write a log for every good build.
                # Arithmetic on denormals is a hundred times slower on CPUs, and dead channels are full of them.
                options += ["-cl-std=CL1.2", "-cl-denorms-are-zero", "-w"]
                if self.device.platform.name == "Oclgrind":  # It cannot run its own optimiser's `freeze` instruction.
                    options.append("-cl-opt-disable")
                self._programs[key] = cl.Program(self.context, kernel_source(file)).build(options)
        return cl.Kernel(self._programs[key], name)

    def allocate(self, size_bytes: int) -> cl.Buffer:
        """The caller has reserved the bytes in the budget."""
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
        """OUT_OF_RESOURCES can mean a full card, a launch too large, or a dead context, so the context is tried."""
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


def _literal(value: int | float | str) -> str:
    if isinstance(value, float):
        return f"{value:.9e}f"
    return str(int(value) if isinstance(value, bool) else value)
