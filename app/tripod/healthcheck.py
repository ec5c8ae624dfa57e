"""A container's health check: exits with 0 if the server in it is ready. It reads the port from TRIPOD_PORT."""

import os
import ssl
import sys
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection


def is_ready(port: int) -> bool:
    # The certificate is for the server's public name, and this connection never leaves the container.
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    for connection in (
        HTTPConnection("127.0.0.1", port, 2),
        HTTPSConnection("127.0.0.1", port, timeout=2, context=unchecked),
    ):
        with suppress(OSError, HTTPException):
            connection.request("GET", "/health/ready")
            return connection.getresponse().status == 200
    return False


if __name__ == "__main__":
    given = os.environ.get("TRIPOD_PORT", "")
    sys.exit(not is_ready(int(given) if given.isdecimal() else 8000))
