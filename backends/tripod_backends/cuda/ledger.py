"""A card's one budget, divided between torch's allocator and what lies outside it."""

from tripod_backends.budget import Budget
from tripod_backends.cuda.context import Context


class Ledger:
    """Keeps torch capped at what the context and ONNX Runtime's arenas leave."""

    def __init__(self, budget: Budget, context: Context) -> None:
        self.budget, self._context = budget, context
        self._outside_torch_bytes = 0

    def reserve(self, name: str, size_bytes: int, *, outside_torch_bytes: int = 0) -> None:
        """Reserves bytes in the budget. `outside_torch_bytes` is the part that torch's allocator does not hand out."""
        self.budget.reserve(name, size_bytes)
        self._move_cap(outside_torch_bytes)

    def release(self, size_bytes: int, *, outside_torch_bytes: int = 0) -> None:
        self.budget.release(size_bytes)
        self._move_cap(-outside_torch_bytes)

    def _move_cap(self, outside_torch_bytes: int) -> None:
        self._outside_torch_bytes += outside_torch_bytes
        self._context.cap_torch(self.budget.limit_bytes - self._outside_torch_bytes)
