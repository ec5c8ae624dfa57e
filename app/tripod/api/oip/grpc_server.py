"""Starts and stops a front's gRPC server."""

import asyncio
from collections import deque

import grpc

from tripod.api.oip.grpc_handlers import Handlers
from tripod.errors import UserError
from tripod.inference.front import Front

KeyAndChain = tuple[bytes, bytes]
"""A private key and its certificate chain, both as PEM."""

_METADATA_BYTES = 64 << 10
_AHEAD_BYTES = 1 << 20
_LARGEST_OPTION = (1 << 31) - 1


class GrpcServer:
    """Runs gRPC for one front, and owns the connections that it accepts."""

    def __init__(self, front: Front, address: str, certificate: KeyAndChain | None) -> None:
        """Bind the gRPC port. Raises `UserError` if the port or the TLS certificate cannot be used."""
        self._settings = settings = front.settings
        self._is_started, self._stopping, self._hurried = False, asyncio.Event(), asyncio.Event()
        self._new_certificates: deque[object] = deque(maxlen=1)
        options = {
            "grpc.max_receive_message_length": settings.max_body,
            "grpc.max_metadata_size": _METADATA_BYTES,
            "grpc.absolute_max_metadata_size": _METADATA_BYTES,
            "grpc.so_reuseport": 1,
            # A call that waits for its turn may send this much, and gRPC must not find out that more would be faster.
            "grpc.http2.lookahead_bytes": _AHEAD_BYTES,
            "grpc.http2.bdp_probe": 0,
            # A client that has stopped reading answers no ping either, and its answers are then dropped.
            "grpc.keepalive_time_ms": int(1000 * max(1, settings.request_timeout)),
            "grpc.keepalive_timeout_ms": int(1000 * max(1, settings.upload_timeout)),
            "grpc.http2.ping_timeout_ms": int(1000 * max(1, settings.upload_timeout)),
        }
        self._server = grpc.aio.server(
            handlers=Handlers(front, self._stopping).services(),
            options=[(name, min(value, _LARGEST_OPTION)) for name, value in options.items()],
        )
        target = f"[{address}]:{settings.grpc_port}" if ":" in address else f"{address}:{settings.grpc_port}"
        try:
            if certificate:
                first = grpc.ssl_server_certificate_configuration([certificate])
                self._server.add_secure_port(target, grpc.dynamic_ssl_server_credentials(first, self._take_certificate))
            else:
                self._server.add_insecure_port(target)
        except RuntimeError as error:
            remedy = "; check --tls-cert and --tls-key, or" if settings.tls_cert else ";"
            raise UserError(f"cannot serve gRPC on {target}{remedy} choose another --grpc-port") from error

    async def replace_certificate(self, certificate: KeyAndChain) -> None:
        """Show new connections another certificate. Raises `UserError` if gRPC cannot use that certificate."""
        # gRPC knows fewer kinds of key than OpenSSL, and its running server would keep the old one without a word.
        trial = grpc.aio.server()
        try:
            trial.add_secure_port("localhost:0", grpc.ssl_server_credentials([certificate]))
        except RuntimeError as error:
            raise UserError("gRPC cannot use the key of --tls-cert; give an RSA key, or an EC key on P-256") from error
        await trial.start()  # Only a server that has started closes its port.
        await trial.stop(None)
        self._new_certificates.append(grpc.ssl_server_certificate_configuration([certificate]))

    def _take_certificate(self) -> object:
        """gRPC calls this from its own threads before each handshake. None tells it to keep its certificate."""
        try:
            return self._new_certificates.pop()
        except IndexError:
            return None

    async def accept(self) -> None:
        await self._server.start()
        self._is_started = True

    def hurry(self) -> None:
        self._hurried.set()

    async def stop(self) -> None:
        """Stop accepting calls, and wait until the accepted ones are answered or `hurry` is called."""
        self._stopping.set()
        if self._is_started:
            gentle = asyncio.create_task(self._server.stop(2 * self._settings.request_timeout + 1))
            hurried = asyncio.create_task(self._hurried.wait())
            await asyncio.wait([gentle, hurried], return_when=asyncio.FIRST_COMPLETED)
            hurried.cancel()
            await asyncio.gather(gentle, self._server.stop(None))
