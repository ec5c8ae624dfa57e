"""Asks the CUDA driver which cards it shows.

Starting the driver fixes which cards a process can see, so the question is asked in another process.
"""

import ctypes
import subprocess
import sys
import uuid

from tripod_backends.errors import Unavailable, brief

_SECONDS = 30
_NO_DEVICE = 100


def uuids_in_cuda() -> list[str]:
    """Returns the UUIDs that CUDA shows under this process's CUDA_VISIBLE_DEVICES, without `GPU-` or `MIG-`."""
    try:
        command = [sys.executable, "-P", "-m", __name__]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS, stdin=subprocess.DEVNULL)
        if done.returncode == 0:
            return done.stdout.split()
        reason = done.stderr.strip().rpartition("\n")[2]
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = brief(error)
    raise Unavailable(
        f"CUDA could not say which of these unlike cards CUDA_VISIBLE_DEVICES numbers ({reason}); "
        "name them by UUID there, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
    )


def main() -> None:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

    def check(status: int) -> None:
        if status:
            sys.exit(0 if status == _NO_DEVICE else f"CUDA error {status}")

    count, device, found = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    check(driver.cuInit(0))
    check(driver.cuDeviceGetCount(ctypes.pointer(count)))
    for index in range(count.value):
        check(driver.cuDeviceGet(ctypes.pointer(device), index))
        check(driver.cuDeviceGetUuid_v2(found, device))
        print(uuid.UUID(bytes=found.raw))


if __name__ == "__main__":
    main()
