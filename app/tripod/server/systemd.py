"""Tells systemd when a `Type=notify` service is ready, and when it begins to stop."""

import logging
import os
import socket

log = logging.getLogger(__name__)


class Notifier:
    """Sends the service's status to systemd, or does nothing if NOTIFY_SOCKET is not set.

    It removes that variable from the environment, so that no child process can speak for the server.
    """

    def __init__(self) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", "")

    def tell(self, *assignments: str) -> None:
        if not self._address:
            return
        address = f"\0{self._address[1:]}" if self._address.startswith("@") else self._address
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(1)
                channel.sendto("\n".join(assignments).encode(), address)
        except OSError as error:
            log.warning("Cannot tell systemd %s at NOTIFY_SOCKET=%s: %s", assignments[0], self._address, error)
