"""Asks a backend for its devices. For a backend with a driver, this runs in a process of its own."""

from tripod_backends import Device
from tripod_backends.toolkit import adapter_class, move_driver_caches


class Lister:
    """Lists one backend's devices for `inventory.discover`."""

    def devices(self, backend: str) -> list[Device]:
        if backend != "cpu":
            move_driver_caches()
        return list(adapter_class(backend).devices())
