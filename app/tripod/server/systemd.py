"""Tells systemd when a `Type=notify` service is ready, and when it begins to stop."""

import logging
import os
import socket

log = logging.getLogger(__name__)


class Notifier:
    """Takes NOTIFY_SOCKET out of the environment, since no child may speak for the server. Without it, says nothing."""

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
