"""The OpenCL adapter."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from tripod_backends import host
from tripod_backends.budget import Budget
from tripod_backends.cuda import cards
from tripod_backends.engines.batches import check_batch, check_precision, padded
from tripod_backends.engines.managed import ManagedSession
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.opencl.compiler import compile_program, lower_model
from tripod_backends.opencl.discovery import inventory
from tripod_backends.opencl.executable import Executable
from tripod_backends.opencl.launch import ceil_div
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import Policy, family_for
from tripod_backends.opencl.tuning import read_winners, winners_path
from tripod_backends.seam import Adapter, Device, Limits, Memory, Session
from tripod_backends.selection import select_device


class OpenClSession(Session):
    engine = "opencl"

    def __init__(self, model: Model, executable: Executable) -> None:
        self._model = model
        self._executable = executable
        self._images_per_item = model.fixed_batch or 1
        self.max_batch = min(model.max_batch, executable.max_items * self._images_per_item)

    def run(self, batch: Batch) -> Scores:
        check_batch(self._model, batch, self.max_batch)
        data, ready = padded(batch, self._images_per_item), batch.dtype != np.uint8
        if ready and self._model.input.layout == "nchw":
            data = data.transpose(0, 2, 3, 1)
        scores = self._executable.run(data, len(data) // self._images_per_item, entry=int(ready))
        return scores.reshape(len(data), self._model.outputs)[: len(batch)]

    def close(self) -> None:
        self._executable.close()


class OpenClAdapter(Adapter):
    api_version = 1

    def __init__(self, device: Device, runtime: Runtime) -> None:
        self.device = device
        self.runtime = runtime
        self._card = cards.card_at(device.pci_address)
        rules = Policy(traits=runtime.traits, family=family_for(runtime.traits))
        self.policy = replace(rules, tuned=read_winners(winners_path(runtime, rules)))

    @classmethod
    def devices(cls) -> Sequence[Device]:
        return list(inventory())

    @classmethod
    def open(cls, selector: str, limits: Limits) -> Self:
        devices = inventory()
        device = select_device(selector, list(devices))
        return cls(device, Runtime(devices[device], Budget(device.id, limits.resolve(_free_bytes(device)))))

    def load(self, model: Model) -> Session:
        check_precision(model, self)
        items = ceil_div(model.max_batch, model.fixed_batch or 1)
        executable = compile_program(
            self.runtime, model.name, lower_model(model), self.policy, max_items=items, image=model.input
        ).executable
        _free_host_copies()
        return ManagedSession(OpenClSession(model, executable), on_close=_free_host_copies)

    def memory(self) -> Memory:
        budget = self.runtime.budget
        return Memory(
            limit_bytes=budget.limit_bytes,
            used_bytes=budget.used_bytes,
            enforced=True,
            covers="every OpenCL buffer; not the driver's context or compiled kernels",
        )

    def sensors(self) -> Mapping[str, float]:
        return cards.sensors(self._card) if self._card else {}

    def close(self) -> None:
        """The context goes with its last reference."""


def _free_bytes(device: Device) -> int:
    """OpenCL cannot tell how much of a card is free; for NVIDIA's, NVML can."""
    if device.host_memory:
        return min(device.total_bytes, host.free_bytes())
    card = cards.card_at(device.pci_address)
    return card.free_bytes if card else device.total_bytes


def _free_host_copies() -> None:
    gc.collect()
    host.return_freed_memory()
