"""The object inside a device's worker process. Each model is loaded, run and closed on a lane of its own."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tripod.serving.checks import load_checked, still_right
from tripod.serving.messages import Loaded, Order, Outcome, Status
from tripod.serving.scores import outcomes
from tripod_backends import Adapter, Device, DeviceLost, InferenceFailed, Limits, Session, Unavailable
from tripod_backends.registry import adapter_class

TARGET = "tripod.serving.worker:Worker"


@dataclass(frozen=True, slots=True)
class _Held:
    order: Order
    session: Session
    loaded: Loaded


def _identity(device: Device) -> tuple[str, str | None]:
    """A processor's name may count its threads, which a new quota changes."""
    return device.kind, device.uuid or device.pci_address or (None if device.kind == "cpu" else device.name)


class Worker:
    adapter: Adapter

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}
        self._collector = ThreadPoolExecutor(1, "collector")

    def devices(self, backend: str) -> list[Device]:
        return list(adapter_class(backend).devices())

    def ping(self) -> None:
        """Its answer shows that the process runs."""

    def open(self, device: Device, limits: Limits) -> None:
        """Ids are positions in a list, and so move to other hardware when a device goes."""
        kind = adapter_class(device.backend)
        found = [each for each in kind.devices() if _identity(each) == _identity(device)]
        if not found:
            raise Unavailable(
                f"{device.name} is no longer listed; check its driver, and that the container still has it"
            )
        now = max(found, key=lambda each: (each.name == device.name, each.id == device.id))
        self.adapter = kind.open(now.id, limits)

    def status(self) -> Status:
        return Status(memory=self.adapter.memory(), sensors=self.adapter.sensors())

    def load(self, key: str, order: Order) -> Loaded:
        self._held[key] = _Held(order, *load_checked(self.adapter, order))
        return self._held[key].loaded

    def unload(self, key: str) -> None:
        if held := self._held.pop(key, None):
            held.session.close()

    def run(
        self, key: str, images: Sequence[bytes], ready: bool, top_ks: Sequence[int]
    ) -> list[Outcome] | Future[list[Outcome]]:
        held = self._held[key]
        order, image = held.order, held.order.model.input
        shape = image.shape(len(images)) if ready else image.pixel_shape(len(images))
        batch = np.frombuffer(bytearray().join(images), np.float32 if ready else np.uint8).reshape(shape)
        collect = held.session.start(batch)

        def finish() -> list[Outcome]:
            return outcomes(collect(), order.activation, order.label_offset, top_ks)

        return finish() if held.loaded.in_flight == 1 else self._collector.submit(finish)

    def probe(self, key: str) -> None:
        """Raises `DeviceLost` unless the model still gives the answer that it gave when it was loaded."""
        held = self._held[key]
        self._collector.submit(int).result()  # Batches in flight own the session's buffers.
        try:
            right = still_right(held.session, held.order.model, held.loaded)
        except InferenceFailed as error:
            raise DeviceLost(f"a probe failed: {error}") from error
        if not right:
            raise DeviceLost(f"a probe of {held.order.model.name} gave wrong or non-finite scores")
