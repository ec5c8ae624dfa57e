"""The CPU adapter: fits a model into the memory limit, on the engine that suits it."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from tripod_backends import host
from tripod_backends.budget import Budget
from tripod_backends.cpu.choice import ONNX_RUNTIME, engine_for, variants_for
from tripod_backends.engines.batches import check_precision
from tripod_backends.engines.managed import ManagedSession
from tripod_backends.errors import OutOfMemory, Unavailable, UnsupportedModel
from tripod_backends.model import Model
from tripod_backends.seam import Adapter, Device, Limits, Memory, Session
from tripod_backends.selection import select_device
from tripod_backends.variants import candidates, named

if TYPE_CHECKING:
    from tripod_backends.cpu.kernels import KernelEngine

# Allocator arenas and layout conversions hold more than the tensors that are live at the graph's peak.
_ACTIVATION_FACTOR = 2
# The resident size also moves with thread stacks and the interpreter's heap, which no model is charged for.
_RESIDENT_SLACK_BYTES = 32 << 20
# With this many times the estimate to spare, the start does not wait for a full batch to show its true size.
_ROOMY_FACTOR = 8


class CpuAdapter(Adapter):
    api_version = 1
    extracts_features = True

    def __init__(self, device: Device, limits: Limits) -> None:
        self.device = device
        self._budget = Budget(device.id, limits.resolve(host.free_bytes()))

    @classmethod
    def devices(cls) -> Sequence[Device]:
        name = f"{host.processor_name()}, {host.compute_threads()} threads"
        return [
            Device(id="cpu", backend="cpu", name=name, kind="cpu", total_bytes=host.total_bytes(), host_memory=True)
        ]

    @classmethod
    def open(cls, selector: str, limits: Limits) -> Self:
        return cls(select_device(selector, cls.devices()), limits)

    def load(self, model: Model) -> Session:
        check_precision(model, self)
        if not (variants := variants_for(model)):
            try:
                return self._on_engine(model)
            except Unavailable as error:  # The device itself is sound.
                raise UnsupportedModel(f"--engine {model.engine} cannot run, because {error}") from error
        variant = named(model, variants) if model.variant else variants[0]
        if variant == ONNX_RUNTIME:
            session = self._on_engine(model)
        else:  # The size that an earlier load measured is ONNX Runtime's.
            session = self._on_engine(
                replace(model, engine=variant.engine, memo=replace(model.memo, measured_memory=None))
            )
            session.memo = model.memo
        session.variant, session.candidates = variant, candidates(model, (v for v in variants if v != variant))
        return session

    def has_variants(self, model: Model) -> bool:
        return bool(variants_for(replace(model, precision="fp32") if model.precision == "fast" else model))

    @cached_property
    def _kernels(self) -> "KernelEngine":
        from tripod_backends.cpu.kernels import KernelEngine

        return KernelEngine(self._budget)

    def _on_engine(self, model: Model) -> Session:
        if model.engine == "opencl" and not model.tflite_path:
            return self._kernels.load(model)
        bytes_per_image = _ACTIVATION_FACTOR * model.activation_bytes_per_image
        max_batch = self._budget.largest_batch(
            model.name, fixed_bytes=model.weight_bytes, bytes_per_image=bytes_per_image, wanted=model.max_batch
        )
        create = engine_for(model)
        while True:
            try:
                return self._measured(model, create, max_batch, model.weight_bytes + max_batch * bytes_per_image)
            except OutOfMemory:
                if max_batch == 1:
                    raise
                max_batch //= 2

    def _measured(self, model: Model, create: Callable[[int], Session], max_batch: int, estimate_bytes: int) -> Session:
        """Creates a session, and charges the budget with the estimate, or with the measured growth if larger."""
        known = (
            model.memo.measured_memory
            if model.memo.measured_memory and model.memo.measured_memory[0] >= max_batch
            else None
        )
        if known:  # Refused at once, if at all, so that making room costs no loads.
            self._budget.reserve(model.name, size_bytes := estimate_bytes + known[1])
            try:
                session = create(max_batch)
            except BaseException:
                self._budget.release(size_bytes)
                raise
        else:
            before_bytes = _settled_resident_bytes()
            session = create(max_batch)
            try:
                if self._budget.free_bytes < _ROOMY_FACTOR * estimate_bytes:
                    session.run(model.input.sample(session.max_batch))
                size_bytes = max(estimate_bytes, _settled_resident_bytes() - before_bytes - _RESIDENT_SLACK_BYTES)
                self._budget.reserve(model.name, size_bytes)
            except BaseException:
                session.close()
                raise
        session.memo = replace(model.memo, measured_memory=known or (max_batch, size_bytes - estimate_bytes))

        def release() -> None:
            self._budget.release(size_bytes)
            if (
                session.engine != "onnxruntime"
            ):  # Its sessions are in no cycle, and a model may be waiting for the room.
                gc.collect()
            host.return_freed_memory()

        return ManagedSession(session, on_close=release)

    def memory(self) -> Memory:
        return Memory(
            limit_bytes=self._budget.limit_bytes,
            used_bytes=self._budget.used_bytes,
            enforced=False,
            covers="weights and activations, estimated at load and checked against the worker's resident size",
        )

    def precisions(self) -> Sequence[str]:
        return ("bf16", "fp32") if host.has_bf16() else ("fp32",)

    def close(self) -> None:
        """Does nothing, since the CPU has no context to release."""


def _settled_resident_bytes() -> int:
    gc.collect()
    host.return_freed_memory()
    return host.resident_bytes()
