"""This process's CUDA context on one card."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tripod_backends.cuda.capture_lock import CAPTURE_LOCK
from tripod_backends.cuda.cards import Card
from tripod_backends.errors import BackendError, DeviceLost, InferenceFailed, OutOfMemory, Unavailable


class Context:
    """The CUDA context and its streams. Every call that needs a real GPU goes through here or through an engine."""

    def __init__(self, card: Card) -> None:
        if "torch" not in sys.modules:
            # A fresh worker sees only its own card, so no library can open a context on another.
            os.environ["CUDA_VISIBLE_DEVICES"] = card.uuid
        try:
            import torch

            from tripod_backends.engines.torch_errors import translated
        except (ImportError, OSError) as error:
            raise Unavailable(f"torch failed to import: {error}; reinstall it") from error

        gc.freeze()  # Walking torch's own objects would hold every model up each time that memory is freed.
        self._card = card
        with translated(f"opening {card.name}", Unavailable):
            self.index = self._find_index()
            self.device = torch.device("cuda", self.index)
            # TF32 is on by default and keeps ten bits, which would make answers differ from other devices'.
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_tf32 = False
            # Sums stay in fp32 at every precision.
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
            # All models share these. cuBLAS keeps a workspace for each stream that it has met.
            self.upload, self.compute = torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)
            # The host waits for the decoder's short kernels, so they go ahead of a running model's.
            self._decoding, self._decoder_lock = torch.cuda.Stream(self.device, priority=-1), threading.Lock()
            self._total_bytes = torch.cuda.mem_get_info(self.device)[1]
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
        """Runs a small convolution, and raises `DeviceLost` if it fails or is wrong.

        A card that torch lists may still have no kernels, or a dead context.
        """
        import torch

        from tripod_backends.engines.torch_errors import translated

        with CAPTURE_LOCK.using(), translated(f"in a test convolution on {self._card.name}", DeviceLost):
            ones = torch.ones(1, 4, 3, 3).to(self.device)
            result = torch.nn.functional.conv2d(ones, ones).item()
        if result != 36:
            raise DeviceLost(f"a test convolution on {self._card.name} gave {result} instead of 36")

    def check_after(self, error: BackendError) -> None:
        """Raises `DeviceLost` if an error killed the context. Most CUDA errors do not say, so the context is tested."""
        try:
            with suppress(OutOfMemory):
                self.prove()
        except DeviceLost as lost:
            raise DeviceLost(f"{self._card.name} stopped working: {error}") from lost

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Lets one thread at a time decode JPEGs, on a stream that is idle before and after the block.

        nvJPEG's hardware writes outside every stream, into memory that torch may hand out again while queued kernels
        still read it. torch keeps each stream's memory apart, so only this stream's kernels have to be waited for.
        """
        import torch

        done = torch.cuda.Event(blocking=True)
        with self._decoder_lock, CAPTURE_LOCK.using(), torch.inference_mode():
            try:
                with torch.cuda.stream(self._decoding):
                    yield
            finally:
                done.record(self._decoding)
                done.synchronize()

    def seconds(self, work: Callable[[], None]) -> float:
        """Times `work` by the card's clock, which also counts the time that the card waits for the host."""
        import torch

        from tripod_backends.engines.torch_errors import translated

        with translated("timing a model", InferenceFailed):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record(self.compute)
            work()
            end.record(self.compute)
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

    def free_bytes(self) -> int:
        import torch

        return torch.cuda.mem_get_info(self.device)[0]

    def torch_bytes(self) -> int:
        import torch

        return torch.cuda.memory_reserved(self.device)

    def cap_torch(self, size_bytes: int) -> None:
        import torch

        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, size_bytes / self._total_bytes)), self.device)

    def release_cache(self) -> None:
        import torch

        from tripod_backends.engines.torch_errors import translated

        gc.collect()
        with translated(f"freeing memory on {self._card.name}", DeviceLost):
            torch.cuda.empty_cache()
