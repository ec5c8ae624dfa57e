"""This process's CUDA context on one card."""

import gc
import os
import sys

from tripod_backends.cuda.cards import Card
from tripod_backends.errors import DeviceLost, Unavailable


class Context:
    """Every call that needs a real GPU goes through here or through an engine."""

    def __init__(self, card: Card) -> None:
        if "torch" not in sys.modules:
            # A fresh worker sees only its own card, so no library can open a context on another.
            os.environ["CUDA_VISIBLE_DEVICES"] = card.uuid
        try:
            import torch

            from tripod_backends.engines.pytorch import translated
        except (ImportError, OSError) as error:
            raise Unavailable(f"torch failed to import: {error}; reinstall it") from error

        self._card = card
        with translated(f"opening {card.name}", Unavailable):
            self.index = self._find_index()
            self.device = torch.device("cuda", self.index)
            # TF32 is on by default and keeps ten bits, which would make answers differ from other devices'.
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_tf32 = False
        try:
            self.prove()
        except DeviceLost as error:
            raise Unavailable(f"{error}; check nvidia-smi and the driver") from error

    def _find_index(self) -> int:
        import torch

        torch.cuda.init()
        if os.environ.get("CUDA_VISIBLE_DEVICES") == self._card.uuid:
            return 0
        for index in range(torch.cuda.device_count()):
            if self._card.uuid.endswith(str(torch.cuda.get_device_properties(index).uuid)):
                return index
        raise Unavailable(f"torch does not see {self._card.uuid}; check CUDA_VISIBLE_DEVICES")

    def prove(self) -> None:
        """A real convolution: a card that torch merely lists may have no kernels, or a dead context."""
        import torch

        from tripod_backends.engines.pytorch import translated

        with translated(f"in a test convolution on {self._card.name}", DeviceLost):
            ones = torch.ones(1, 4, 3, 3).to(self.device)
            result = torch.nn.functional.conv2d(ones, ones).item()
        if result != 36:
            raise DeviceLost(f"a test convolution on {self._card.name} gave {result} instead of 36")

    def free_bytes(self) -> int:
        import torch

        return torch.cuda.mem_get_info(self.device)[0]

    def torch_bytes(self) -> int:
        import torch

        return torch.cuda.memory_reserved(self.device)

    def cap_torch(self, size_bytes: int) -> None:
        import torch

        total_bytes = torch.cuda.mem_get_info(self.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, size_bytes / total_bytes)), self.device)

    def release_cache(self) -> None:
        import torch

        gc.collect()
        torch.cuda.empty_cache()
