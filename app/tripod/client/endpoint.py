"""Where a running server is, and how to be let in: its URL, the API key and the certificates to trust."""

import os
import ssl
from dataclasses import dataclass, field
from typing import Self

import httpx

from tripod.errors import UserError


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint:
    """A checked address of a server. `url` has no final slash, and `tls` is None for plain HTTP."""

    url: str = field(repr=False)
    headers: tuple[tuple[bytes, bytes], ...] = field(repr=False)
    tls: ssl.SSLContext | None

    @classmethod
    def of(cls, url: str, api_key: str | None = None, ca_file: str | os.PathLike[str] | None = None) -> Self:
        """Raises `UserError` if the URL, the key or the file of certificates cannot be used."""
        try:
            parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        except httpx.InvalidURL:
            parsed = httpx.URL()
        is_plain = parsed.host and (parsed.port or 0) < 1 << 16 and not (parsed.query or parsed.fragment)
        if parsed.scheme not in ("http", "https") or not is_plain:
            raise UserError(f"the server's address is {url!r}; give a URL such as http://127.0.0.1:8000")
        key = (api_key or "").strip()
        if not key.isprintable():
            raise UserError("the API key holds a line break or another control character; give only the key")
        if ca_file and parsed.scheme == "http":
            raise UserError("a CA's certificate has no effect on plain HTTP; begin the server's URL with https://")
        return cls(
            url=str(parsed).rstrip("/"),
            headers=((b"X-API-Key", key.encode()),) if key else (),
            tls=_trusting(ca_file) if parsed.scheme == "https" else None,
        )

    def __str__(self) -> str:
        """The URL for messages, without any password in it."""
        return str(httpx.URL(self.url).copy_with(userinfo=b""))

    def unreachable(self, error: Exception) -> UserError:
        """Return the error for a connection that failed, with its remedy."""
        cause = str(error) or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            remedy = "use the host name in its certificate, and give a private CA as --ca-file, or ca_file= in Python"
        else:
            remedy = "check the URL, and that tripod serve is running"
        return UserError(f"cannot reach {self} ({cause}); {remedy}")


def _trusting(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else httpx.create_ssl_context()
    except OSError as error:
        where = ca_file or "SSL_CERT_FILE"
        raise UserError(f"cannot read certificates from {where} ({error.strerror}); give a PEM file") from error
