"""Reads a server's API keys and TLS certificate, at the start and on SIGHUP.

Only the main process reads the files. It hands their contents to the fronts, so all fronts agree, and a front that is
replaced while a file is broken gets the last good contents.
"""

import logging
import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tripod.config import Settings
from tripod.errors import UserError
from tripod.inference.keys import Keyring, read_keys

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Certificate:
    """A TLS certificate chain and its private key, both as PEM."""

    chain: bytes
    key: bytes = field(repr=False)

    def context(self) -> ssl.SSLContext:
        """Return a server's TLS context. Raises `OSError` if the chain and the key are no usable pair."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with _as_file(self.chain) as chain, _as_file(self.key) as key:
            context.load_cert_chain(chain, key, _refuse_passphrase)
        return context


@dataclass(frozen=True, slots=True)
class Credentials:
    """The keys that a server accepts, and the certificate that it shows if it uses TLS."""

    keys: Keyring
    certificate: Certificate | None


def read_credentials(settings: Settings) -> Credentials:
    """Read the keys and the certificate. Raises `UserError` if a file is broken."""
    return Credentials(read_keys(settings), _read_certificate(settings))


def read_again(settings: Settings, credentials: Credentials) -> Credentials:
    """Read the keys and the certificate anew. For a file that is broken, log why and keep what it held before."""
    try:
        credentials = replace(credentials, keys=read_keys(settings))
    except UserError as error:
        log.error("Keeping the old keys: %s", error)
    try:
        credentials = replace(credentials, certificate=_read_certificate(settings))
    except UserError as error:
        log.error("Keeping the old certificate: %s", error)
    return credentials


def _read_certificate(settings: Settings) -> Certificate | None:
    if not settings.tls_cert:
        return None
    try:
        certificate = Certificate(settings.tls_cert.read_bytes(), (settings.tls_key or settings.tls_cert).read_bytes())
        certificate.context()
    except OSError as error:
        raise UserError(f"cannot use --tls-cert and --tls-key: {error}; give a PEM certificate and its key") from error
    return certificate


def _refuse_passphrase() -> str:
    """Stop OpenSSL from asking for a passphrase on the terminal, where nobody would answer."""
    raise UserError("the key of --tls-cert has a passphrase; remove it with: openssl pkey -in OLD -out NEW")


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """Give `data` a path, which is all that `ssl` takes. On Linux, a private key thus never reaches a disk."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("tripod-tls"), "wb", buffering=0) as file:
            file.write(data)
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "tls.pem")).write_bytes(data)
            yield str(path)
