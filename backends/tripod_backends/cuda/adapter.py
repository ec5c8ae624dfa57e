"""The CUDA adapter: a card's budget, and the models that share it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from tripod_backends.budget import Budget, size_text
from tripod_backends.cuda.advice import installed_torch, problem_with
from tripod_backends.cuda.cards import Card, cards_on_the_bus, sensors, visible_cards
from tripod_backends.cuda.context import Context
from tripod_backends.cuda.ledger import Ledger
from tripod_backends.cuda.sizing import MOST_DEFAULT_IMAGES
from tripod_backends.engines.batches import check_precision
from tripod_backends.engines.managed import ManagedSession
from tripod_backends.errors import Unavailable
from tripod_backends.model import Model
from tripod_backends.seam import Adapter, Device, Limits, Memory, Session
from tripod_backends.selection import select_device

# Below this a card has no room for a context and a small model.
_FULL_BELOW_BYTES = 768 << 20


class CudaAdapter(Adapter):
    """Runs models on one NVIDIA card.

    Its budget covers the CUDA context, each ONNX Runtime arena and each torch model. torch's allocator is capped at
    what the context and the arenas leave.
    """

    api_version = 1
    extracts_features = True

    def __init__(self, device: Device, card: Card, limits: Limits) -> None:
        self.device = device
        self._card = card
        self._budget = Budget(device.id, limits.resolve(card.free_bytes))
        self._context = Context(card)
        self._ledger = Ledger(self._budget, self._context)
        # Only a load captures graphs, so with this lock only running batches have to pass the capture lock.
        self._changing = threading.Lock()
        # Another job allocating at this moment would be mistaken for the context, so the figure is bounded.
        context_bytes = min(max(0, card.free_bytes - self._context.free_bytes()), 1 << 30)
        self._ledger.reserve("the CUDA context", context_bytes, outside_torch_bytes=context_bytes)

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
        from tripod_backends.cuda.loading import Loader

        check_precision(model, self)
        with self._changing:
            session = Loader(model, self._context, self._ledger).run()
        return ManagedSession(session, on_failure=self._context.check_after, closing_lock=self._changing)

    def has_variants(self, model: Model) -> bool:
        return True

    def elapsed_seconds(self, work: Callable[[], None]) -> float:
        return self._context.seconds(work)

    def memory(self) -> Memory:
        return Memory(
            limit_bytes=self._budget.limit_bytes,
            used_bytes=self._budget.used_bytes,
            enforced=True,
            covers="the CUDA context, torch's allocator and ONNX Runtime's arenas; not cuDNN's and cuBLAS's handles",
        )

    def precisions(self) -> Sequence[str]:
        """Lists the card's precisions. A card without tensor cores offers only fp32, as fp16 is seldom faster there."""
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
    """Lists the cards with the most free memory first. Their ids are numbered in PCI order."""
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
            host_memory=card.host_memory,
            default_batch=MOST_DEFAULT_IMAGES,
            uuid=card.uuid,
            pci_address=card.pci_address,
            problem=problem,
        )
        found.append((device, card))
    return sorted(found, key=lambda pair: -(pair[1].free_bytes >> 30))
