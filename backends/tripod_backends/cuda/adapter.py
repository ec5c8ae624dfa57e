"""The CUDA adapter: torch for torch sources, ONNX Runtime's CUDA provider for ONNX files."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from tripod_backends.budget import Budget, size_text
from tripod_backends.cuda.advice import installed_torch, problem_with
from tripod_backends.cuda.cards import Card, cards_on_the_bus, sensors, visible_cards
from tripod_backends.cuda.context import Context
from tripod_backends.engines.batches import check_precision
from tripod_backends.engines.managed import ManagedSession
from tripod_backends.errors import BackendError, DeviceLost, OutOfMemory, Unavailable, UnsupportedModel
from tripod_backends.model import Model
from tripod_backends.seam import Adapter, Device, Limits, Memory, Session
from tripod_backends.selection import select_device

# Below this a card has no room for a context and a small model.
_FULL_BELOW_BYTES = 768 << 20
# cuDNN's workspaces and allocator rounding come on top of the tensors that are live at the graph's peak.
_ACTIVATION_FACTOR = 3
_WORKSPACE_BYTES = 64 << 20


class CudaAdapter(Adapter):
    """The budget holds the context, each ONNX Runtime arena and each torch model. torch is capped at the rest."""

    api_version = 1

    def __init__(self, device: Device, card: Card, limits: Limits) -> None:
        self.device = device
        self._card = card
        self._budget = Budget(device.id, limits.resolve(card.free_bytes))
        self._context = Context(card)
        # Another job allocating at this moment would be mistaken for the context, so the figure is bounded.
        self._outside_torch_bytes = min(max(0, card.free_bytes - self._context.free_bytes()), 1 << 30)
        self._budget.reserve("the CUDA context", self._outside_torch_bytes)
        self._cap_torch()

    @classmethod
    def devices(cls) -> Sequence[Device]:
        try:
            return [device for device, _ in _inventory()]
        except Unavailable as error:
            driverless = [] if "CUDA_VISIBLE_DEVICES" in str(error) else cards_on_the_bus()
            if not driverless:
                raise
            return [
                Device(
                    id=f"cuda:{index}",
                    backend="cuda",
                    name="NVIDIA GPU",
                    kind="gpu",
                    total_bytes=0,
                    pci_address=address,
                    problem=str(error),
                )
                for index, address in enumerate(driverless)
            ]

    @classmethod
    def open(cls, selector: str, limits: Limits) -> Self:
        cards = dict(_inventory())
        device = select_device(selector, list(cards))
        return cls(device, cards[device], limits)

    def load(self, model: Model) -> Session:
        check_precision(model, self)
        fixed_bytes = model.weight_bytes + _WORKSPACE_BYTES
        bytes_per_image = _ACTIVATION_FACTOR * model.activation_bytes_per_image
        max_batch = self._budget.largest_batch(
            model.name, fixed_bytes=fixed_bytes, bytes_per_image=bytes_per_image, wanted=model.max_batch
        )
        try:
            if model.torch:
                session, release = self._load_torch(model, max_batch)
            else:
                session, release = self._load_onnx(model, max_batch, fixed_bytes + max_batch * bytes_per_image)
        except (UnsupportedModel, OutOfMemory) as error:
            self._test_device(error)
            self._context.release_cache()
            raise
        return ManagedSession(session, on_close=release, on_failure=self._test_device)

    def _load_torch(self, model: Model, max_batch: int) -> tuple[Session, Callable[[], None]]:
        from tripod_backends.engines.pytorch import TorchSession

        before_bytes = self._context.torch_bytes()
        session = TorchSession(model, self._context.device, max_batch=max_batch, streamed=True)
        # The allocator's cap has already held the model within what was free.
        grown_bytes = max(model.weight_bytes, self._context.torch_bytes() - before_bytes)
        size_bytes = min(grown_bytes, self._budget.free_bytes)
        self._budget.reserve(model.name, size_bytes)

        def release() -> None:
            self._budget.release(size_bytes)
            self._context.release_cache()

        return session, release

    def _load_onnx(self, model: Model, max_batch: int, arena_bytes: int) -> tuple[Session, Callable[[], None]]:
        while True:
            try:
                return self._load_into_arena(model, max_batch, arena_bytes)
            except OutOfMemory:
                if arena_bytes < self._budget.free_bytes:
                    arena_bytes = min(2 * arena_bytes, self._budget.free_bytes)
                elif max_batch > 1:
                    max_batch //= 2
                else:
                    raise

    def _load_into_arena(self, model: Model, max_batch: int, arena_bytes: int) -> tuple[Session, Callable[[], None]]:
        try:
            from tripod_backends.engines.ort import Provider
            from tripod_backends.engines.ort_bound import BoundOrtSession
        except ImportError as error:
            raise UnsupportedModel(
                f"ONNX files need ONNX Runtime on CUDA ({error}); run: pip install 'tripod-server[cuda]'"
            ) from error

        # Uploading and normalising are torch's, so that part of the model's share stays within torch's cap.
        own_bytes = arena_bytes - min(
            arena_bytes // 2, _WORKSPACE_BYTES // 2 + 16 * math.prod(model.input.shape(max_batch))
        )

        def release() -> None:
            self._budget.release(arena_bytes)
            self._outside_torch_bytes -= own_bytes
            self._context.release_cache()
            self._cap_torch()

        options = {
            "device_id": str(self._context.index),
            "gpu_mem_limit": str(own_bytes),
            "arena_extend_strategy": "kSameAsRequested",
            "cudnn_conv_algo_search": "HEURISTIC",
            "cudnn_conv_use_max_workspace": "0",
            "use_tf32": "0",
        }
        self._budget.reserve(model.name, arena_bytes)
        self._outside_torch_bytes += own_bytes
        self._cap_torch()
        try:
            provider = Provider(name="CUDAExecutionProvider", options=options)
            return BoundOrtSession(model, provider, self._context.device, max_batch=max_batch), release
        except BackendError:
            release()
            raise

    def _cap_torch(self) -> None:
        self._context.cap_torch(self._budget.limit_bytes - self._outside_torch_bytes)

    def _test_device(self, error: BackendError) -> None:
        """Most CUDA errors do not say whether the context survived; a small computation does."""
        try:
            self._context.prove()
        except OutOfMemory:
            return
        except DeviceLost as lost:
            raise DeviceLost(f"{self.device.id} stopped working: {error}") from lost

    def memory(self) -> Memory:
        return Memory(
            limit_bytes=self._budget.limit_bytes,
            used_bytes=self._budget.used_bytes,
            enforced=True,
            covers="the CUDA context, torch's allocator and ONNX Runtime's arenas; not cuDNN's and cuBLAS's handles",
        )

    def precisions(self) -> Sequence[str]:
        """Before tensor cores, fp16 is no faster than fp32 on most cards."""
        capability = self._card.capability
        return (
            ("fp16", "bf16", "fp32")
            if capability >= (8, 0)
            else ("fp16", "fp32")
            if capability >= (7, 0)
            else ("fp32",)
        )

    def sensors(self) -> Mapping[str, float]:
        return sensors(self._card)

    def close(self) -> None:
        self._context.release_cache()


def _inventory() -> list[tuple[Device, Card]]:
    """Numbered in PCI order, and listed with the most free memory first."""
    torch = installed_torch()
    found = []
    for index, card in enumerate(visible_cards()):
        problem = problem_with(card, torch)
        if problem is None and card.free_bytes < _FULL_BELOW_BYTES:
            problem = f"{card.name} is full, with {size_text(card.free_bytes)} free; see nvidia-smi for what holds it"
        device = Device(
            id=f"cuda:{index}",
            backend="cuda",
            name=card.name,
            kind="gpu",
            total_bytes=card.total_bytes,
            uuid=card.uuid,
            pci_address=card.pci_address,
            problem=problem,
        )
        found.append((device, card))
    return sorted(found, key=lambda pair: -(pair[1].free_bytes >> 30))
