"""Binds a schedule's launches to built kernels and allocated buffers, and runs them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pyopencl as cl

from tripod_backends.errors import OutOfMemory, brief
from tripod_backends.graph.ir import Array
from tripod_backends.graph.views import Storage
from tripod_backends.opencl.flights import Flights, check_statuses
from tripod_backends.opencl.launch import Launch, ceil_div
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import IN_FLIGHT, Plan, Schedule


class Refused(Exception):
    """The driver will not build or start one launch.

    A smaller launch may work, or with `lacks_resources` the same launch in more free memory.
    """

    def __init__(self, launch: Launch, reason: str, *, lacks_resources: bool = False) -> None:
        super().__init__(f"layer {launch.layer}, kernel {launch.kernel}: {reason}")
        self.launch, self.lacks_resources = launch, lacks_resources


@dataclass(frozen=True, slots=True, kw_only=True)
class _Bound:
    """A launch with its kernel's arguments set. It holds no Storage, so the host's copy of the weights can be freed."""

    label: str
    kernel: cl.Kernel
    items_argument: int
    ranges: Sequence[int]
    group_size: int

    def enqueue(self, queue: cl.CommandQueue, items: int) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self.kernel, (self.ranges[items],), (self.group_size,))


@dataclass(slots=True, kw_only=True)
class _Route:
    """One plan, bound on the device. `items` is the value that its kernels' last argument holds now."""

    most_items: int
    queue: cl.CommandQueue
    bound: Sequence[_Bound]
    entries: Sequence[tuple[cl.Buffer, int]]
    output: cl.Buffer
    items: int = 0

    def set_items(self, items: int) -> None:
        if items != self.items:
            for bound in self.bound:
                bound.kernel.set_arg(bound.items_argument, np.int32(items))
            self.items = items


class Executable:
    """Runs a schedule, and owns its buffers. With `flush_every`, the driver is handed that many launches at a time."""

    def __init__(self, runtime: Runtime, name: str, planned: Schedule, max_items: int) -> None:
        self.max_items = max_items
        self.in_flight = IN_FLIGHT if planned.queued else 1
        self.flush_every = 0
        self._runtime = runtime
        self._output_size = planned.output.size
        self._buffers: list[cl.Buffer] = []
        self._flights: Flights | None = None
        self._queues: list[cl.CommandQueue] = []
        lanes = range(min(planned.lanes, max_items))
        kernels = [[[_build(runtime, each) for each in plan.launches] for plan in planned.plans] for _ in lanes]
        self.size_bytes = planned.size_bytes(max_items)
        runtime.budget.reserve(name, self.size_bytes)
        try:
            with runtime.translated(f"allocating {name}"):
                self._queues = [cl.CommandQueue(runtime.context) for _ in lanes]
                self._queue = self._queues[0]
                constants = {storage: self._constant(storage) for storage in planned.constants}
                self._lanes = [
                    self._lane(planned, *each, constants) for each in zip(self._queues, kernels, strict=True)
                ]
                if planned.queued:
                    waiting, *results = map(self._scratch, planned.queue_bytes(max_items))
                    self._flights = Flights(runtime, self._queue, waiting, results)
        except BaseException:
            self.close()
            raise

    def _constant(self, storage: Storage) -> cl.Buffer:
        assert storage.fill is not None
        self._buffers.append(self._runtime.allocate(storage.size_bytes))
        cl.enqueue_copy(self._queue, self._buffers[-1], np.ascontiguousarray(storage.fill(), storage.element))
        return self._buffers[-1]

    def _scratch(self, size_bytes: int) -> cl.Buffer:
        self._buffers.append(self._runtime.allocate(size_bytes))
        # Drivers allocate at first use. Using it now makes a full card fail here and not in a request.
        cl.enqueue_copy(self._queue, self._buffers[-1], np.zeros(1, np.uint8))
        return self._buffers[-1]

    def _lane(
        self,
        planned: Schedule,
        queue: cl.CommandQueue,
        kernels: Sequence[Sequence[cl.Kernel]],
        constants: dict[Storage, cl.Buffer],
    ) -> list[_Route]:
        slots = [self._scratch(size) for size in planned.slot_bytes(ceil_div(self.max_items, len(self._queues)))]

        def route(plan: Plan, own: Sequence[cl.Kernel]) -> _Route:
            buffers = constants | {storage: slots[index] for storage, index in plan.memory.slot_of.items()}
            return _Route(
                most_items=plan.most_items,
                queue=queue,
                bound=[self._bind(*pair, buffers) for pair in zip(plan.launches, own, strict=True)],
                entries=[(buffers[storage], first) for storage, first in planned.entries],
                output=buffers[planned.output],
            )

        return [route(*pair) for pair in zip(planned.plans, kernels, strict=True)]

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
        """Uploads a batch, runs its launches and downloads the result, as [items, output size]."""
        return self.start(data, items, entry)()

    def start(self, data: Array, items: int, entry: int = 0) -> Callable[[], Array]:
        """Returns what collects the batch. `in_flight` may be started before the first is collected."""
        data, result = np.ascontiguousarray(data).reshape(items, -1), np.empty((items, self._output_size), np.float32)
        with self._runtime.translated("running a batch"):
            if self._flights:
                ((route, _),) = self._pieces(items)
                buffer, first = route.entries[entry]
                return self._flights.start(data, buffer, lambda: self._launch(route, first), route.output, result)
            # pyopencl waits for a transfer when its event is dropped, so the events are held until the end.
            events: list[tuple[str, cl.Event]] = []
            try:
                for route, part in self._pieces(items):
                    (buffer, first), queue = route.entries[entry], route.queue
                    events.append(("the upload", cl.enqueue_copy(queue, buffer, data[part], is_blocking=False)))
                    events += self._launch(route, first)
                    events.append(
                        ("the download", cl.enqueue_copy(queue, result[part], route.output, is_blocking=False))
                    )
                    queue.flush()
            finally:
                for queue in self._queues:
                    queue.finish()
            check_statuses(self._runtime, events)
        return lambda: result

    def _pieces(self, items: int) -> Iterator[tuple[_Route, slice]]:
        """Yields a route for each piece of a batch, already set to that piece's size."""
        size = min(self._lanes[0][-1].most_items, ceil_div(items, len(self._lanes)))
        for start, lane in zip(range(0, items, size), cycle(self._lanes)):
            route = next(route for route in lane if size <= route.most_items)
            route.set_items(min(size, items - start))
            yield route, slice(start, start + size)

    def _launch(self, route: _Route, first: int) -> list[tuple[str, cl.Event]]:
        events = []
        for count, bound in enumerate(route.bound[first:], 1):
            try:
                events.append((bound.label, bound.enqueue(route.queue, route.items)))
            except cl.Error:
                with self._runtime.translated(f"at {bound.label}"):
                    raise
            if self.flush_every and count % self.flush_every == 0:
                route.queue.flush()
        return events

    def warm(self, data: Array, items: int, plan: int, launches: Sequence[Launch]) -> None:
        """Runs one plan from the first entry, waiting after every launch, so that a refusal is traced to its launch."""
        for launch, bound in zip(launches, self._uploaded(data, items, plan), strict=True):
            try:
                bound.enqueue(self._queue, items).wait()
            except cl.MemoryError as error:
                raise OutOfMemory(f"the driver ran out of memory at {bound.label}; free some on the device") from error
            except cl.Error as error:
                self._runtime.prove()
                reason = f"{brief(error)} with a work-group of {launch.group_size}"
                raise Refused(launch, reason, lacks_resources="OUT_OF_" in str(error)) from error

    def profile(self, data: Array, items: int) -> list[float]:
        """Returns the seconds of each launch for a batch, by the device's clock, since waiting would idle a CPU's
        threads.
        """
        piece = min(items, self._lanes[0][-1].most_items)
        launches = self._uploaded(data.reshape(items, -1)[:piece], piece, -1)
        with self._runtime.translated("timing a batch"):
            queue = cl.CommandQueue(self._runtime.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            events = []
            for bound in launches:
                events.append(bound.enqueue(queue, piece))
                queue.flush()
            queue.finish()
            return [1e-9 * (event.profile.end - event.profile.start) * items / piece for event in events]

    def _uploaded(self, data: Array, items: int, plan: int) -> Sequence[_Bound]:
        route = self._lanes[0][plan]
        with self._runtime.translated("uploading a batch"):
            route.set_items(items)
            cl.enqueue_copy(self._queue, route.entries[0][0], np.ascontiguousarray(data))
            self._queue.finish()
        return route.bound

    def close(self) -> None:
        with suppress(cl.Error):  # The context may be dead.
            for queue in self._queues:
                queue.finish()
        for buffer in self._buffers:
            with suppress(cl.Error):
                buffer.release()
        self._buffers, self._lanes, self._flights = [], [], None
        self._runtime.budget.release(self.size_bytes)
        self.size_bytes = 0


def _build(runtime: Runtime, launch: Launch) -> cl.Kernel:
    """Builds a launch's kernel, and checks the kernel's own limits, which can be far below its device's."""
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
