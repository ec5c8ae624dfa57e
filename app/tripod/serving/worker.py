"""The object inside a device's worker process. Each model is loaded, run and closed on a lane of its own."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tripod.serving.checks import load_checked, still_right
from tripod.serving.messages import Loaded, Order, Outcome, Status
from tripod.serving.scores import outcomes
from tripod_backends import Adapter, Device, DeviceLost, InferenceFailed, Limits, Session
from tripod_backends.registry import adapter_class
from tripod_backends.selection import backend_of

TARGET = "tripod.serving.worker:Worker"


@dataclass(frozen=True, slots=True)
class _Held:
    order: Order
    session: Session
    loaded: Loaded


class Worker:
    adapter: Adapter

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}
        self._collector = ThreadPoolExecutor(1, "collector")

    def devices(self, backend: str) -> list[Device]:
        return list(adapter_class(backend).devices())

    def open(self, selector: str, limits: Limits) -> None:
        self.adapter = adapter_class(backend_of(selector)).open(selector, limits)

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
