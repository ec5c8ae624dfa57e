"""The memory budget of one device, which its models share."""

import threading

from tripod_backends.errors import OutOfMemory


def size_text(size_bytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 1 << shift:
            return f"{size_bytes / (1 << shift):.1f} {unit}"
    return f"{size_bytes} bytes"


class Budget:
    def __init__(self, device_id: str, limit_bytes: int) -> None:
        self.device_id = device_id
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._lock = threading.Lock()

    @property
    def free_bytes(self) -> int:
        return max(0, self.limit_bytes - self.used_bytes)

    def largest_batch(self, name: str, *, fixed_bytes: int, bytes_per_image: int, wanted: int) -> int:
        """Returns the largest batch, up to `wanted`, that fits in the free budget. It reserves nothing."""
        if fixed_bytes + bytes_per_image > self.free_bytes:
            raise self.refusal(name, fixed_bytes + bytes_per_image)
        return min(wanted, (self.free_bytes - fixed_bytes) // max(1, bytes_per_image))

    def reserve(self, name: str, size_bytes: int) -> None:
        with self._lock:
            if size_bytes > self.free_bytes:
                raise self.refusal(name, size_bytes)
            self.used_bytes += size_bytes

    def release(self, size_bytes: int) -> None:
        with self._lock:
            self.used_bytes -= size_bytes

    def refusal(self, name: str, needed_bytes: int) -> OutOfMemory:
        return OutOfMemory(
            f"{name} needs {size_text(needed_bytes)} ({needed_bytes} bytes) on {self.device_id} but "
            f"{size_text(self.free_bytes)} ({self.free_bytes} bytes) is left; "
            "raise --memory-limit or load fewer models",
            shortfall_bytes=needed_bytes - self.free_bytes,
        )
