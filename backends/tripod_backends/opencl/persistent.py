"""Runs a whole schedule as one launch of a persistent kernel. `kernels/persistent.cl` explains how and why."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np
import pyopencl as cl

from tripod_backends.errors import brief
from tripod_backends.graph.ir import Array
from tripod_backends.graph.views import Storage
from tripod_backends.opencl.executable import Refused
from tripod_backends.opencl.flights import check_statuses
from tripod_backends.opencl.launch import Launch, ceil_div
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import Schedule, padded_bytes
from tripod_backends.opencl.sources import build_options, persistent_source

_CONSTANTS, _SCRATCH, _INPUT, _OUTPUT = range(4)
_LINE_INTS = 16
# PoCL hands a thread several work-groups at once, so there must be enough for every thread to get one.
_GROUPS_FOR_A_THREAD = 64

Place = tuple[int, int]
"""One of the kernel's four buffers, and an offset in it."""


class PersistentExecutable:
    """Runs a schedule as one launch, and owns its buffers. Each team of threads has scratch memory for one item."""

    in_flight = 1

    def __init__(self, runtime: Runtime, name: str, planned: Schedule, max_items: int) -> None:
        (plan,) = planned.plans
        self.max_items, self._runtime, self._output_size = max_items, runtime, planned.output.size
        self._threads, self._teams = runtime.traits.compute_units, min(planned.lanes, max_items)
        constant_starts = [0, *accumulate(padded_bytes(each.size_bytes) for each in planned.constants)]
        slot_starts = [0, *accumulate(map(padded_bytes, plan.memory.slot_bytes))]
        places = {each: (_CONSTANTS, start) for each, start in zip(planned.constants, constant_starts, strict=False)}
        places |= {each: (_SCRATCH, slot_starts[slot]) for each, slot in plan.memory.slot_of.items()}
        places[planned.output] = _OUTPUT, 0
        parts = {_identity(launch): launch for launch in plan.launches}
        numbers = {identity: number for number, identity in enumerate(parts)}
        width = max(len(_stage(launch, 0, places)) for launch in plan.launches)
        self._counter_row = _LINE_INTS * ceil_div(len(plan.launches), _LINE_INTS)
        defines = {
            "THREADS": self._threads,
            "STAGE_INTS": width,
            "COUNTERS": self._counter_row,
            "SCRATCH_BYTES": slot_starts[-1],
            "OUTPUT_BYTES": planned.output.size_bytes,
        }
        try:
            self._kernel = cl.Kernel(
                runtime.build(persistent_source([*parts.values()]), build_options(defines)), "network"
            )
        except cl.Error as error:
            raise Refused(
                plan.launches[0], f"the network as one kernel failed to build: {brief(error, 1200)}"
            ) from error

        self.size_bytes = planned.size_bytes(max_items)
        self._buffers: list[cl.Buffer] = []
        runtime.budget.reserve(name, self.size_bytes)
        try:
            with runtime.translated(f"allocating {name}"):
                self._queue = cl.CommandQueue(runtime.context)
                self._places = [
                    self._allocate(constant_starts[-1]),
                    self._allocate(self._teams * slot_starts[-1]),
                    *map(self._allocate, planned.queue_bytes(max_items)),
                ]
                for each in planned.constants:
                    assert each.fill is not None
                    values = np.ascontiguousarray(each.fill(), each.element)
                    cl.enqueue_copy(self._queue, self._places[_CONSTANTS], values, dst_offset=places[each][1])
                self._zeros = np.zeros(_LINE_INTS + 3 * (max_items + self._threads) * self._counter_row, np.int32)
                self._counters = self._allocate(self._zeros.nbytes)
                self._entries = []
                for storage, first in planned.entries:
                    own = places | {storage: (_INPUT, 0)}
                    rows = [_stage(each, numbers[_identity(each)], own) for each in plan.launches[first:]]
                    stages = np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
                    self._entries.append((self._allocate(stages.nbytes), len(stages), storage.size_bytes))
                    cl.enqueue_copy(self._queue, self._entries[-1][0], stages)
        except BaseException:
            self.close()
            raise

    def _allocate(self, size_bytes: int) -> cl.Buffer:
        self._buffers.append(self._runtime.allocate(max(1, size_bytes)))
        return self._buffers[-1]

    def run(self, data: Array, items: int, entry: int = 0) -> Array:
        """Returns [items, output size]."""
        data, result = np.ascontiguousarray(data).reshape(items, -1), np.empty((items, self._output_size), np.float32)
        (stages, stage_count, input_bytes), queue, teams = self._entries[entry], self._queue, min(items, self._teams)
        members = ceil_div(self._threads, teams)
        zeros = self._zeros[: _LINE_INTS + items * (members + 1) * self._counter_row]
        sizes = map(np.int32, (stage_count, input_bytes, items, teams, members))
        # pyopencl waits for a transfer when its event is dropped, so the events are held until the end.
        events: list[tuple[str, cl.Event]] = []
        with self._runtime.translated("running a batch"):
            self._kernel.set_args(*self._places, stages, self._counters, *sizes)
            groups = _GROUPS_FOR_A_THREAD * self._threads
            try:
                for buffer, values in ((self._places[_INPUT], data), (self._counters, zeros)):
                    events.append(("the upload", cl.enqueue_copy(queue, buffer, values, is_blocking=False)))
                events.append(("the network", cl.enqueue_nd_range_kernel(queue, self._kernel, (groups,), (1,))))
                events.append(
                    ("the download", cl.enqueue_copy(queue, result, self._places[_OUTPUT], is_blocking=False))
                )
            finally:
                queue.finish()
            check_statuses(self._runtime, events)
        return result

    def start(self, data: Array, items: int, entry: int = 0) -> Callable[[], Array]:
        result = self.run(data, items, entry)
        return lambda: result

    def close(self) -> None:
        for buffer in self._buffers:
            with suppress(cl.Error):  # The context may be dead.
                buffer.release()
        self._buffers = []
        self._runtime.budget.release(self.size_bytes)
        self.size_bytes = 0


def _identity(launch: Launch) -> Sequence[str]:
    """Returns a key that is equal for launches that run the same code."""
    return launch.file, launch.kernel, *build_options(launch.defines)


def _stage(launch: Launch, part: int, places: Mapping[Storage, Place]) -> list[int]:
    """Returns a launch's row in the kernel's table of stages."""
    arguments = (places[each] if isinstance(each, Storage) else each.tolist() for each in launch.arguments)
    return [part, launch.work_items(1), *(value for argument in arguments for value in argument)]
