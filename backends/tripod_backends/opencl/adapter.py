"""The OpenCL adapter."""

import gc
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyopencl as cl

from tripod_backends import host
from tripod_backends.budget import Budget
from tripod_backends.cuda import cards
from tripod_backends.engines.batches import check_batch, check_precision, padded
from tripod_backends.engines.managed import ManagedSession
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.opencl.compiler import Compiled, compile_program, lower_model
from tripod_backends.opencl.discovery import inventory
from tripod_backends.opencl.executable import Executable
from tripod_backends.opencl.launch import ceil_div
from tripod_backends.opencl.persistent import PersistentExecutable
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import Policy, family_for
from tripod_backends.opencl.tuning import read_winners, tune_at_load, winners_path
from tripod_backends.opencl.vendors import POCL, reported_free_bytes
from tripod_backends.seam import Adapter, Device, Limits, Memory, Session
from tripod_backends.selection import select_device


class OpenClSession(Session):
    engine = "opencl"

    def __init__(self, model: Model, executable: Executable | PersistentExecutable, notes: Sequence[str]) -> None:
        self._model = model
        self._executable = executable
        self._images_per_item = model.fixed_batch or 1
        self.max_batch = min(model.max_batch, executable.max_items * self._images_per_item)
        self.precision, self.in_flight, self.notes = model.precision, executable.in_flight, notes

    def run(self, batch: Batch) -> Scores:
        return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Scores]:
        check_batch(self._model, batch, self.max_batch)
        data, ready = padded(batch, self._images_per_item), batch.dtype != np.uint8
        if ready and self._model.input.layout == "nchw":
            data = data.transpose(0, 2, 3, 1)
        collect = self._executable.start(data, len(data) // self._images_per_item, entry=int(ready))
        return lambda: collect().reshape(len(data), self._model.outputs)[: len(batch)]

    def close(self) -> None:
        self._executable.close()


class OpenClAdapter(Adapter):
    api_version = 1
    extracts_features = True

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
        limit_bytes = limits.resolve(_free_bytes(device, devices[device]))
        return cls(device, Runtime(devices[device], Budget(device.id, limit_bytes)))

    def load(self, model: Model) -> Session:
        check_precision(model, self)
        items = ceil_div(model.max_batch, model.fixed_batch or 1)
        session = self._session(model, items)
        _free_host_copies()
        return ManagedSession(session, on_close=_free_host_copies)

    def _session(self, model: Model, items: int) -> Session:
        program = lower_model(model)
        notes: list[str] = []
        if not self.runtime.traits.is_cpu and not model.memo.short_lived:
            self.policy, notes = tune_at_load(self.runtime, model, program, self.policy, items)
        policy = replace(self.policy, persistent=self.runtime.device.platform.name == POCL)
        compiled = compile_program(self.runtime, model.name, program, policy, max_items=items, image=model.input)
        return OpenClSession(model, compiled.executable, [*notes, *_notes_on(compiled, model)])

    def precisions(self) -> Sequence[str]:
        """Lists the precisions, fastest first.

        Any device can store fp16, but it is sure to be faster only on a GPU that also computes with it.
        """
        traits = self.runtime.traits
        return ("fp16", "fp32") if traits.half_arithmetic and not traits.is_cpu else ("fp32", "fp16")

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
        """Does nothing, since the OpenCL context is released with its last reference."""


def _notes_on(compiled: Compiled, model: Model) -> list[str]:
    """Returns notes on which fast paths the model takes, where that depends on the driver."""
    notes = [f"the driver refused a launch, so a slower one runs ({each})" for each in compiled.refusals[:1]]
    products = [launch.defines for launch in compiled.schedule.plans[-1].launches if "W_ROW" in launch.defines]
    if model.quantised:
        kinds = Counter(defines["W_TYPE"] for defines in products)
        notes.append(
            f"of {len(products)} products, {kinds['int']} use integer dot products, "
            f"{kinds['char']} widen int8 weights and {kinds['float']} have float weights"
        )
    if model.precision == "fp16" and not any(defines.get("HALF_ARITHMETIC") for defines in products):
        notes.append("values are stored as fp16 and computed in fp32, which saves memory but may not save time")
    return notes


def _free_bytes(device: Device, driver_device: cl.Device) -> int:
    """Returns a device's free memory. Core OpenCL cannot tell, so AMD's driver or NVML is asked."""
    if device.host_memory:
        return min(device.total_bytes, host.free_bytes())
    card = cards.card_at(device.pci_address)
    free_bytes = card.free_bytes if card else reported_free_bytes(driver_device)
    return device.total_bytes if free_bytes is None else min(free_bytes, device.total_bytes)


def _free_host_copies() -> None:
    gc.collect()
    host.return_freed_memory()
