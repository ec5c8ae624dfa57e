"""The object inside a device's worker process: what the supervisor may ask of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from tripod.processes import descriptors
from tripod.processes.garbage import rare_collections
from tripod.worker.autotuning.tuner import Autotuner
from tripod.worker.batcher import Batcher, Resident
from tripod.worker.link import FrontLink
from tripod.worker.messages import Loaded, LoadRequest, Notice, Status
from tripod.worker.queue import BatchSize
from tripod_backends import Adapter, Device, Limits, Unavailable
from tripod_backends.toolkit import adapter_class, move_driver_caches


def _identity(device: Device) -> tuple[str, str | None]:
    """Returns what identifies a device across restarts.

    A processor's name is left out: it may count the threads, which a new quota changes.
    """
    return device.kind, device.uuid or device.pci_address or (None if device.kind == "cpu" else device.name)


class Worker:
    """Owns one device's adapter, and the models that are loaded on it. A `WorkerClient` calls these methods."""

    adapter: Adapter

    def __init__(self) -> None:
        self._batcher = Batcher()
        self._has_noticed = False

    def ping(self) -> None:
        """Do nothing. The answer to this call shows the supervisor that the worker is not frozen."""

    @rare_collections()
    def open(self, device: Device, limits: Limits) -> None:
        """Open a device, found by its identity. Its id is a position in a list, which shifts when a device goes."""
        move_driver_caches()
        kind = adapter_class(device.backend)
        found = [each for each in kind.devices() if _identity(each) == _identity(device)]
        if not found:
            raise Unavailable(
                f"{device.name} is no longer listed; check its driver, and that the container still has it"
            )
        now = max(found, key=lambda each: (each.name == device.name, each.id == device.id))
        self.adapter = kind.open(now.id, limits)
        self._tuner = Autotuner(self.adapter, self._batcher)

    def status(self) -> Status:
        return Status(memory=self.adapter.memory(), sensors=self.adapter.sensors())

    def load(self, key: str, load_request: LoadRequest) -> Loaded:
        thread = ThreadPoolExecutor(1, key)
        with self._tuner.paused():
            before_bytes = self._used_bytes()
            session, loaded = thread.submit(self._tuner.load, key, load_request).result()
            loaded = replace(loaded, size_bytes=self._used_bytes() - before_bytes)
            self._batcher.add(key, Resident(load_request, session, loaded, thread, BatchSize(loaded.max_batch)))
        return loaded

    def settle(self, key: str) -> Loaded:
        """Try all of a model's engines now, and move the model to the fastest."""
        return self._tuner.settle(key)

    def _used_bytes(self) -> int:
        """Return the device memory in use, or 0 if the adapter cannot tell. The figure only sharpens an estimate."""
        with suppress(Exception):
            return self.adapter.memory().used_bytes
        return 0

    def unload(self, key: str) -> None:
        with self._tuner.paused():
            self._tuner.forget(key)
            if resident := self._batcher.remove(key):
                with resident.thread:
                    resident.thread.submit(resident.session.close).result()

    def check(self, key: str, batch_seconds: float) -> None:
        self._batcher.check(key, batch_seconds)

    def notice(self) -> Notice:
        """Wait for the next notice. Asking for it shows that the supervisor has dealt with the one before."""
        if self._has_noticed:
            self._batcher.notices.task_done()
        self._has_noticed = True
        return self._batcher.notices.get()

    def connect(self, handle: descriptors.Handle) -> None:
        """Take the connection and the arena of a front, and start a thread that reads that front's images."""
        connection, files = descriptors.receive(handle)
        link = FrontLink(connection, files[0] if files else None)
        threading.Thread(target=self._batcher.serve, args=(link,), name="front", daemon=True).start()
