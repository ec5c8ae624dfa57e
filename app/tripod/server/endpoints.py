"""All the servers of one front: HTTP and, if it is asked for, gRPC."""

import asyncio
import os
import socket
from typing import TYPE_CHECKING

from tripod.api import tracing
from tripod.inference.front import Front
from tripod.inference.prediction_log import PredictionLog
from tripod.server.credentials import Certificate, Credentials
from tripod.server.http import HttpServer

if TYPE_CHECKING:
    from tripod.api.oip.grpc_server import GrpcServer


class Endpoints:
    """Starts, reloads and stops a front's HTTP and gRPC servers together, with their keys and prediction log."""

    def __init__(self, front: Front, listener: socket.socket) -> None:
        self._front, self._address = front, listener.getsockname()[0]
        self._http = HttpServer(front, listener)
        self._grpc: GrpcServer | None = None
        self._certificate: Certificate | None = None

    async def build(self, credentials: Credentials) -> None:
        """Create the servers, which accept nothing yet. Raises `UserError` if gRPC cannot be served."""
        self._front.keys = credentials.keys
        self._certificate = certificate = credentials.certificate
        if path := self._front.settings.prediction_log:
            self._front.prediction_log = PredictionLog(path, self._front.metrics.dropped_lines.inc)
        await self._http.build(certificate)
        if self._front.settings.grpc_port is not None:
            # Children never use gRPC, and its handlers for a fork would stop its threads for each that is started.
            os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
            os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would write among the log's lines, in its own format.
            from tripod.api.oip.grpc_server import GrpcServer

            pair = (certificate.key, certificate.chain) if certificate else None
            self._grpc = GrpcServer(self._front, self._address, pair)

    async def reload(self, credentials: Credentials) -> None:
        """Take new keys and a new certificate, and reopen the prediction log.

        Raises `UserError` if gRPC cannot use the certificate. Both servers then keep the old one.
        """
        self._front.keys = credentials.keys
        if self._front.prediction_log:
            self._front.prediction_log.reopen()
        if (certificate := credentials.certificate) and certificate != self._certificate:
            if self._grpc:
                await self._grpc.replace_certificate((certificate.key, certificate.chain))
            self._http.replace_certificate(certificate)
            self._certificate = certificate

    async def accept(self) -> None:
        self._http.accept()
        if self._grpc:
            await self._grpc.accept()

    def hurry(self) -> None:
        """Make `stop` return without waiting for unanswered requests."""
        self._http.hurry()
        if self._grpc:
            self._grpc.hurry()

    async def stop(self) -> None:
        """Stop accepting connections, and wait until the accepted requests are answered."""
        await asyncio.gather(self._http.stop(), *([self._grpc.stop()] if self._grpc else []))
        if self._front.prediction_log:
            await self._front.prediction_log.close()
        await tracing.flush()
