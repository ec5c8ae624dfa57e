"""Caches built programs on disk. It takes no lock, so a worker that is killed leaves nothing in the next one's way."""

import hashlib
from contextlib import suppress

import pyopencl as cl

from tripod_backends.folders import cache_folder, write_whole
from tripod_backends.opencl.vendors import POCL

_FORMAT = 1
_DIGEST_BYTES = 32
# The first two have good caches of their own, and a simulator's programs are not worth keeping.
_UNKEPT_PLATFORMS = (POCL, "NVIDIA CUDA", "Oclgrind")


def built(context: cl.Context, source: str, options: list[str]) -> cl.Program:
    """Returns a built program, from the cache if possible.

    A binary that is damaged, or that the driver will not take, is built again from source.
    """
    (device,) = context.devices
    if device.platform.name in _UNKEPT_PLATFORMS:
        return _build(cl.Program(context, source), options)
    key = [_FORMAT, device.platform.version, device.name, device.driver_version, source, options]
    path = cache_folder() / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    with suppress(OSError, cl.Error):
        content = path.read_bytes()
        # Drivers trust a binary, and crash on a damaged one.
        if hashlib.sha256(binary := content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return _build(cl.Program(context, [device], [binary]), options)
    program = _build(cl.Program(context, source), options)
    with suppress(OSError, cl.Error):  # A cache may be read-only.
        (binary,) = program.binaries
        write_whole(path, hashlib.sha256(binary).digest() + binary)
    return program


def _build(program: cl.Program, options: list[str]) -> cl.Program:
    # Whoever imported pyopencl before this package did has left its cache on, and False turns that off.
    program.build(options, cache_dir=False)  # type: ignore[arg-type]
    return program
