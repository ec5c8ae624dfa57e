"""Launches bound to built kernels and allocated buffers."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from tripod_backends.errors import OutOfMemory, brief
from tripod_backends.graph.ir import Array
from tripod_backends.graph.memory import MemoryPlan
from tripod_backends.graph.views import Storage
from tripod_backends.opencl.launch import Launch, ceil_div
from tripod_backends.opencl.runtime import Runtime


class Refused(Exception):
    """The driver will not build or start one launch. A smaller one may do."""

    def __init__(self, launch: Launch, reason: str) -> None:
        super().__init__(f"layer {launch.layer}, kernel {launch.kernel}: {reason}")
        self.launch = launch


@dataclass(frozen=True, slots=True, kw_only=True)
class _Bound:
    """What a launch needs from now on. It holds no Storage, so the host's copy of the weights can be freed."""

    label: str
    kernel: cl.Kernel
    items_argument: int
    ranges: Sequence[int]
    group_size: int

    def enqueue(self, queue: cl.CommandQueue, items: int) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self.kernel, (self.ranges[items],), (self.group_size,))


class Executable:
    """`entries` are where data may be uploaded, each with the index of the launch that reads it first."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        launches: Sequence[Launch],
        plan: MemoryPlan,
        *,
        entries: Sequence[tuple[Storage, int]],
        output: Storage,
        max_items: int,
    ) -> None:
        self.max_items = max_items
        self._runtime = runtime
        self._output_size = output.size
        self._items = 0
        self._buffers: list[cl.Buffer] = []
        kernels = [_build(runtime, launch) for launch in launches]
        self.size_bytes = plan.constant_bytes + max_items * plan.bytes_per_item
        runtime.budget.reserve(name, self.size_bytes)
        try:
            with runtime.translated(f"allocating {name}"):
                self._queue = cl.CommandQueue(runtime.context)
                buffers = self._allocate(plan)
                self._bound = [self._bind(*pair, buffers) for pair in zip(launches, kernels, strict=True)]
            self._entries = [(buffers[storage], first) for storage, first in entries]
            self._output = buffers[output]
        except BaseException:
            self.close()
            raise

    def _allocate(self, plan: MemoryPlan) -> dict[Storage, cl.Buffer]:
        buffers = {}
        for storage in plan.constants:
            assert storage.fill is not None
            self._buffers.append(self._runtime.allocate(4 * storage.size))
            buffers[storage] = self._buffers[-1]
            cl.enqueue_copy(self._queue, buffers[storage], np.ascontiguousarray(storage.fill(), np.float32))
        slots = []
        for size in plan.slot_sizes:
            slots.append(self._runtime.allocate(4 * size * self.max_items))
            self._buffers.append(slots[-1])
            # Drivers allocate at first use. Using it now makes a full card fail here and not in a request.
            cl.enqueue_copy(self._queue, slots[-1], np.zeros(1, np.float32))
        return buffers | {storage: slots[index] for storage, index in plan.slot_of.items()}

    def _bind(self, launch: Launch, kernel: cl.Kernel, buffers: dict[Storage, cl.Buffer]) -> _Bound:
        for index, argument in enumerate(launch.arguments):
            kernel.set_arg(index, buffers[argument] if isinstance(argument, Storage) else argument.tobytes())
        size = launch.group_size
        return _Bound(
            label=f"layer {launch.layer}, kernel {launch.kernel}",
            kernel=kernel,
            items_argument=len(launch.arguments),
            ranges=[ceil_div(launch.work_items(items), size) * size for items in range(self.max_items + 1)],
            group_size=size,
        )

    def run(self, data: Array, items: int, entry: int = 0) -> Array:
        """One upload, the launches and one download. Returns [items, output size]."""
        result = np.empty((items, self._output_size), np.float32)
        with self._runtime.translated("running a batch"):
            # pyopencl waits for an upload when its event is dropped, so the event is held until the end.
            upload, first = self._upload(data, items, entry)
            for bound in self._bound[first:]:
                try:
                    bound.enqueue(self._queue, items)
                except cl.Error:
                    with self._runtime.translated(f"at {bound.label}"):
                        raise
            cl.enqueue_copy(self._queue, result, self._output)
            del upload
        return result

    def time_each(self, data: Array, items: int, launches: Sequence[Launch]) -> list[float]:
        """Runs from the first entry, waiting after every launch, so that a refusal is traced to its launch."""
        with self._runtime.translated("uploading a batch"):
            self._upload(data, items, 0)[0].wait()
        seconds = []
        for launch, bound in zip(launches, self._bound, strict=True):
            start = time.perf_counter()
            try:
                bound.enqueue(self._queue, items).wait()
            except cl.MemoryError as error:
                raise OutOfMemory(f"the driver ran out of memory at {bound.label}; free some on the device") from error
            except cl.Error as error:
                self._runtime.prove()
                raise Refused(launch, f"{brief(error)} with a work-group of {launch.group_size}") from error
            seconds.append(time.perf_counter() - start)
        return seconds

    def profile(self, data: Array, items: int) -> list[float]:
        """Each launch's seconds by the device's clock. Waits between launches would idle a CPU's threads."""
        with self._runtime.translated("timing a batch"):
            self._upload(data, items, 0)[0].wait()
            queue = cl.CommandQueue(self._runtime.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            events = [bound.enqueue(queue, items) for bound in self._bound]
            queue.finish()
            return [1e-9 * (event.profile.end - event.profile.start) for event in events]

    def _upload(self, data: Array, items: int, entry: int) -> tuple[cl.Event, int]:
        if items != self._items:
            for bound in self._bound:
                bound.kernel.set_arg(bound.items_argument, np.int32(items))
            self._items = items
        buffer, first = self._entries[entry]
        return cl.enqueue_copy(self._queue, buffer, np.ascontiguousarray(data), is_blocking=False), first

    def close(self) -> None:
        with suppress(cl.Error, AttributeError):  # The context may be dead, or the queue never made.
            self._queue.finish()
        for buffer in self._buffers:
            with suppress(cl.Error):
                buffer.release()
        self._buffers, self._bound = [], []
        self._runtime.budget.release(self.size_bytes)
        self.size_bytes = 0


def _build(runtime: Runtime, launch: Launch) -> cl.Kernel:
    """A built kernel's own limits can be far below its device's."""
    info = cl.kernel_work_group_info
    try:
        kernel = runtime.kernel(launch.file, launch.kernel, launch.defines)
        work_items = kernel.get_work_group_info(info.WORK_GROUP_SIZE, runtime.device)
        local_bytes = kernel.get_work_group_info(info.LOCAL_MEM_SIZE, runtime.device)
    except cl.Error as error:
        raise Refused(launch, f"the build failed: {brief(error, 1200)}") from error
    if launch.group_size > work_items:
        raise Refused(launch, f"it needs a work-group of {launch.group_size} but the limit is {work_items}")
    if local_bytes > runtime.traits.local_bytes:
        raise Refused(
            launch, f"it needs {local_bytes} bytes of local memory but the limit is {runtime.traits.local_bytes}"
        )
    return kernel
