"""A front's gRPC server, with the key, the limits and the records that HTTP has."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc

from tripod.api.answers import SMALL_BYTES
from tripod.api.calls import ApiKey, Call
from tripod.api.oip import grpc_calls
from tripod.api.oip.grpc_calls import HEALTH, INFERENCE, METHODS, Method, decoded
from tripod.api.problems import status_of
from tripod.errors import Code, RequestError, UserError
from tripod.inference.front import Front
from tripod.protos import message

_Method = Callable[[Call, Any], Awaitable[None]]

_INFER, _STREAM, _WATCH = f"/{INFERENCE}/ModelInfer", f"/{INFERENCE}/ModelStreamInfer", f"/{HEALTH}/Watch"
_CODES: dict[Code, grpc.StatusCode] = {
    "unauthorized": grpc.StatusCode.UNAUTHENTICATED,
    "forbidden": grpc.StatusCode.PERMISSION_DENIED,
    "not_found": grpc.StatusCode.NOT_FOUND,
    "model_not_found": grpc.StatusCode.NOT_FOUND,
    "device_not_found": grpc.StatusCode.NOT_FOUND,
    "upload_timeout": grpc.StatusCode.DEADLINE_EXCEEDED,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "queue_full": grpc.StatusCode.UNAVAILABLE,
    "inference_failed": grpc.StatusCode.INTERNAL,
    "no_device": grpc.StatusCode.UNAVAILABLE,
    "model_unavailable": grpc.StatusCode.UNAVAILABLE,
    "deadline_exceeded": grpc.StatusCode.DEADLINE_EXCEEDED,
}
_METADATA_BYTES = 64 << 10
# Clients refuse trailers of 8 KiB, and a character may take nine bytes there.
_DETAIL_CHARACTERS = 800
# A stream is read no further while this many of its requests are unanswered.
_STREAM_WINDOW = 32
_POLL_SECONDS = 0.25


class Grpc:
    """Every method is registered as one that streams both ways, which looks the same on the wire.

    So the key and the limits are checked before a message is read, and reading and writing have timeouts.
    """

    def __init__(self, front: Front, address: str) -> None:
        """Raises `UserError`."""
        self._front, self._key, settings = front, ApiKey(front.settings.key()), front.settings
        options = {
            "grpc.max_receive_message_length": min(settings.max_body, (1 << 31) - 1),
            "grpc.max_metadata_size": _METADATA_BYTES,
            "grpc.absolute_max_metadata_size": _METADATA_BYTES,
            "grpc.so_reuseport": 1,
        }
        methods: dict[str, _Method] = {path: partial(self._unary, each) for path, each in METHODS.items()}
        methods |= {_INFER: self._infer, _STREAM: self._infer, _WATCH: self._watch}
        handlers = {
            path: grpc.stream_stream_rpc_method_handler(partial(self._guarded, path, each))
            for path, each in methods.items()
        }
        services = [
            grpc.method_handlers_generic_handler(
                name, {path.rpartition("/")[2]: each for path, each in handlers.items() if path.startswith(f"/{name}/")}
            )
            for name in (INFERENCE, HEALTH)
        ]
        self._server = grpc.aio.server(handlers=services, options=[*options.items()])
        self._is_started, self._stopping, self._hurried = False, asyncio.Event(), asyncio.Event()
        target = f"[{address}]:{settings.grpc_port}" if ":" in address else f"{address}:{settings.grpc_port}"
        try:
            if settings.tls_cert:
                pair = (settings.tls_key or settings.tls_cert).read_bytes(), settings.tls_cert.read_bytes()
                self._server.add_secure_port(target, grpc.ssl_server_credentials([pair]))
            else:
                self._server.add_insecure_port(target)
        except (RuntimeError, OSError) as error:
            remedy = "; check --tls-cert and --tls-key, or" if settings.tls_cert else ";"
            raise UserError(f"cannot serve gRPC on {target}{remedy} choose another --grpc-port") from error

    async def accept(self) -> None:
        await self._server.start()
        self._is_started = True

    def hurry(self) -> None:
        self._hurried.set()

    async def stop(self) -> None:
        """Once accepted requests are answered."""
        self._stopping.set()
        if self._is_started:
            gentle = asyncio.create_task(self._server.stop(2 * self._front.settings.request_timeout + 1))
            hurried = asyncio.create_task(self._hurried.wait())
            await asyncio.wait([gentle, hurried], return_when=asyncio.FIRST_COMPLETED)
            hurried.cancel()
            await asyncio.gather(gentle, self._server.stop(None))

    @contextmanager
    def _recorded(self, path: str, request_id: bytes) -> Iterator[Call]:
        """A failure ends up in the call's `error`, and goes no further."""
        call = Call(self._front, request_id)
        try:
            yield call
            call.status = 200
        except (grpc.aio.BaseError, ConnectionError):
            pass  # Its client has gone.
        except Exception as error:
            refusal = error if isinstance(error, RequestError) else call.bug()
            call.status, call.error = status_of(refusal.code, "oip"), (refusal.code, refusal.detail)
        finally:
            call.end(path, "gRPC", path, is_timed=path in (_INFER, _STREAM))

    async def _guarded(self, path: str, method: _Method, _: object, context: Any) -> None:
        headers = _headers(context)
        is_public = path == _WATCH or (path in METHODS and METHODS[path].public)
        is_admitted = is_public or self._key.admits(headers)
        if path == _STREAM and is_admitted:  # Each of its requests is a call.
            await self._stream(context, headers.get(b"x-request-id", b""))
            return
        with self._recorded(path, headers.get(b"x-request-id", b"")) as call:
            context.set_trailing_metadata([("x-request-id", call.id)])
            if not is_admitted:
                raise ApiKey.refusal()
            await method(call, context)
        if call.error:
            code, detail = call.error
            context.set_code(_CODES.get(code, grpc.StatusCode.INVALID_ARGUMENT))
            context.set_details(detail[:_DETAIL_CHARACTERS])

    async def _read(self, context: Any, seconds: float) -> bytes:
        try:
            async with asyncio.timeout(seconds):
                data = await context.read()
        except TimeoutError:
            detail = f"the request did not arrive within {seconds:g} s; send it again, or raise the server's timeouts"
            raise RequestError("upload_timeout", detail) from None
        if not isinstance(data, bytes):  # gRPC has told the client itself if the message was too large.
            raise RequestError("bad_request", "the call holds no message, or one over --max-body; send one within it")
        return data

    async def _write(self, context: Any, answer: Any) -> None:
        """Until then its request counts against the limits."""
        try:
            async with asyncio.timeout(self._front.settings.request_timeout):
                await context.write(answer.SerializeToString())
        except TimeoutError:
            raise ConnectionError from None

    async def _unary(self, method: Method, call: Call, context: Any) -> None:
        data = await self._read(context, self._front.settings.upload_timeout)
        if len(data) > SMALL_BYTES:
            raise RequestError("too_large", "this method's request may hold 1 MiB; send only names")
        fields = await method.run(call.front, decoded(method.request, data))
        await self._write(context, message(f"inference.{method.answer}")(**fields))

    async def _infer(self, call: Call, context: Any) -> None:
        ticket = call.enter()
        data = await self._read(context, self._front.settings.request_timeout)
        ticket.hold(size_bytes := len(data))
        request = decoded("InferRequest", data)
        del data
        await self._write(context, await grpc_calls.infer(call, request, size_bytes))

    async def _stream(self, context: Any, request_id: bytes) -> None:
        """Requests run side by side, so that they can share batches, and are answered in order."""
        answering: deque[asyncio.Task[None]] = deque()
        stopping, reading = asyncio.create_task(self._stopping.wait()), asyncio.create_task(context.read())
        try:
            while True:
                await asyncio.wait([reading, stopping], return_when=asyncio.FIRST_COMPLETED)
                if not reading.done() or not isinstance(data := reading.result(), bytes):
                    break
                before = answering[-1] if answering else None
                answering.append(asyncio.create_task(self._answer_one(context, request_id, data, before)))
                while answering and (answering[0].done() or len(answering) >= _STREAM_WINDOW):
                    await answering.popleft()
                if stopping.done():
                    break
                reading = asyncio.create_task(context.read())
            await asyncio.gather(*answering)
            if stopping.done():
                context.set_code(grpc.StatusCode.UNAVAILABLE)
                context.set_details("the server is stopping; send what is unanswered on a new stream")
        finally:
            for task in (stopping, reading, *answering):
                task.cancel()

    async def _answer_one(
        self, context: Any, request_id: bytes, data: bytes, before: asyncio.Task[None] | None
    ) -> None:
        answer, refusal = message("inference.StreamResponse")(), None
        with self._recorded(_STREAM, request_id) as call:
            try:
                request = decoded("InferRequest", data)
                answer.infer_response.id = request.id
                call.enter().hold(len(data))
                answer.infer_response.CopyFrom(await grpc_calls.infer(call, request, len(data)))
            except Exception as error:
                refusal = error if isinstance(error, RequestError) else call.bug()
                answer.error_message = refusal.detail
            if before:
                await asyncio.wait([before])
            await self._write(context, answer)
            if refusal:
                raise refusal

    async def _watch(self, call: Call, context: Any) -> None:
        name = decoded("HealthRequest", await self._read(context, self._front.settings.upload_timeout)).service
        told, is_last = None, False
        while not is_last:
            is_last = self._stopping.is_set()
            if (status := grpc_calls.health(call.front, name)) != told:
                await self._write(context, message("inference.Health")(status=(told := status)))
            await asyncio.sleep(0 if is_last else _POLL_SECONDS)


def _headers(context: Any) -> dict[bytes, bytes]:
    return {key.encode(): value.encode() for key, value in context.invocation_metadata() if isinstance(value, str)}
