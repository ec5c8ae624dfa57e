"""Keeps a GPU busy: one batch is uploaded and queued while the one before it runs."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import pyopencl as cl

from tripod_backends.errors import InferenceFailed
from tripod_backends.graph.ir import Array
from tripod_backends.opencl.runtime import Runtime

Events = Sequence[tuple[str, cl.Event]]
"""Each with the label of its command."""

_NAP_SECONDS = 0.0002
# The share of a batch's last time that is slept through before the driver is asked to wait.
_SLEPT = 0.9


def check_statuses(runtime: Runtime, events: Events) -> None:
    """Raises an error if a kernel was aborted. The read can still succeed, with the scores of the batch before."""
    for label, event in events:
        if (status := event.command_execution_status) < 0:
            runtime.prove()
            raise InferenceFailed(
                f"{runtime.budget.device_id} aborted {label} with status {status}; "
                "lower --max-batch, update the driver, or use another device"
            )


class Flights:
    """The batches in flight on a GPU.

    Transfers have queues of their own, and go through buffers that no kernel touches. `waiting` holds a batch until the
    one before it is done with the input. Each batch in flight has one of `results`.
    """

    def __init__(self, runtime: Runtime, queue: cl.CommandQueue, waiting: cl.Buffer, results: list[cl.Buffer]) -> None:
        self._runtime, self._queue, self._waiting, self._free = runtime, queue, waiting, results
        self._uploads, self._downloads = cl.CommandQueue(runtime.context), cl.CommandQueue(runtime.context)
        self._taken: list[cl.Event] = []
        self._seconds: dict[int, float] = {}
        self._last_end = 0.0
        queue.finish()

    def start(
        self, data: Array, entry: cl.Buffer, launch: Callable[[], Events], output: cl.Buffer, result: Array
    ) -> Callable[[], Array]:
        if not self._free:
            raise InferenceFailed("a batch was started before an earlier one was collected; keep to in_flight")
        slot = self._free.pop()
        try:
            taken, self._taken = self._taken, []
            cl.enqueue_copy(self._uploads, self._waiting, data, wait_for=taken)
            self._uploads.finish()  # A blocking write promises only that the host's memory is free again.
            self._taken = [cl.enqueue_copy(self._queue, entry, self._waiting, byte_count=data.nbytes)]
            events = [("the upload", self._taken[0]), *launch()]
            events.append(("the download", cl.enqueue_copy(self._queue, slot, output, byte_count=result.nbytes)))
            self._queue.flush()
        except BaseException:
            self._free.append(slot)
            with suppress(cl.Error):
                self._queue.finish()
            self._taken = []
            raise
        started = time.perf_counter()

        def collect() -> Array:
            try:
                with self._runtime.translated("running a batch"):
                    self._await(events[-1][1], len(result), started)
                    cl.enqueue_copy(self._downloads, result, slot)
                    check_statuses(self._runtime, events)
            finally:
                self._free.append(slot)
            return result

        return collect

    def _await(self, event: cl.Event, items: int, started: float) -> None:
        """Waits for a batch, asleep for most of the time, since NVIDIA's and Intel's drivers spin a core while they
        wait.
        """
        begun = max(started, self._last_end)
        until = begun + _SLEPT * self._seconds.get(items, 0.0)
        while time.perf_counter() < until and event.command_execution_status > cl.command_execution_status.COMPLETE:
            time.sleep(_NAP_SECONDS)
        event.wait()
        self._last_end = time.perf_counter()
        self._seconds[items] = self._last_end - begun
