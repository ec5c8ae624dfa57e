"""How much of the host this process may use. Containers set limits that the usual calls do not see."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil


def affinity() -> set[int]:
    """Returns the processors that this process may run on, or an empty set if the system does not say."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def cpu_count(root: Path = Path("/")) -> int:
    """Returns how many processors this process may use, by its affinity mask and the quotas of its cgroups."""
    counts = [len(affinity()) or os.cpu_count() or 1]
    for folder in _cgroups(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and min(quota) > 0:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def compute_threads() -> int:
    """Returns the number of threads for dense arithmetic, which gains nothing from hyper-threading."""
    return min(cpu_count(), psutil.cpu_count(logical=False) or cpu_count())


def processor_name() -> str:
    return _cpu_info("model name") or platform.processor() or platform.machine()


def processor_flags() -> list[str]:
    return sorted((_cpu_info("flags") or _cpu_info("Features")).split())


def has_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(processor_flags())


def has_vnni() -> bool:
    return not {"avx512_vnni", "avx_vnni"}.isdisjoint(processor_flags())


def int8_saturates() -> bool:
    """Returns whether int8 sums can saturate here, as on x86 without VNNI or with flags that cannot be read."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and not has_vnni()


def _cpu_info(key: str) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


def total_bytes(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups(root, "memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def free_bytes() -> int:
    # A cgroup's own usage figure counts page cache that would be given up, so only its limit is taken.
    return min(psutil.virtual_memory().available, total_bytes())


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def return_freed_memory() -> None:
    """Ask glibc to hand freed pages back; it otherwise keeps a loaded model's temporaries for good."""
    import ctypes

    if os.name == "posix" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = Path(path.lstrip("/"))
        yield from (mount / part for part in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """Returns the integers in a file, or none if the file is absent or says `max`."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
