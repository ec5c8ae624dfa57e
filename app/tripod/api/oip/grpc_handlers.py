"""Applies to each gRPC call the API key, the limits, the metrics, the trace and the logging that HTTP requests have."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any

import grpc

from tripod.api import tracing
from tripod.api.answers import SMALL_BYTES
from tripod.api.calls import Call
from tripod.api.oip import grpc_calls
from tripod.api.oip.grpc_calls import HEALTH, INFERENCE, METHODS, Method, decoded
from tripod.api.problems import status_of
from tripod.errors import Code, RequestError
from tripod.inference.front import Front
from tripod.protos import message

_Work = Callable[[Call, Any], Awaitable[bytes | None]]

_INFER, _STREAM, _WATCH = f"/{INFERENCE}/ModelInfer", f"/{INFERENCE}/ModelStreamInfer", f"/{HEALTH}/Watch"
_PUBLIC = {_WATCH, *(path for path, method in METHODS.items() if method.public)}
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
# Clients refuse trailers of 8 KiB, and a character may take nine bytes there.
_DETAIL_CHARACTERS = 800
# A stream is read no further while this many of its requests are unanswered.
_STREAM_WINDOW = 32
_POLL_SECONDS = 0.25
_READERS, _TURN_SECONDS = 4, 1


class Handlers:
    """The handlers of a front's gRPC methods.

    Every method is registered as one that streams its requests, which looks the same on the wire. That lets Tripod
    check the key and the limits before it reads a message, and put a timeout on the reading.
    """

    def __init__(self, front: Front, stopping: asyncio.Event) -> None:
        self._front, self._settings, self._stopping = front, front.settings, stopping
        self._readers = asyncio.Semaphore(_READERS)
        self._tracer = tracing.tracer()

    def services(self) -> list[Any]:
        works: dict[str, _Work] = {path: partial(self._unary, method) for path, method in METHODS.items()}
        handlers = {
            path: grpc.stream_unary_rpc_method_handler(partial(self._guarded, path, work))
            for path, work in (works | {_INFER: self._infer}).items()
        }
        handlers[_WATCH] = grpc.stream_stream_rpc_method_handler(partial(self._guarded, _WATCH, self._watch))
        handlers[_STREAM] = grpc.stream_stream_rpc_method_handler(self._stream)
        return [
            grpc.method_handlers_generic_handler(
                name, {path.rpartition("/")[2]: each for path, each in handlers.items() if path.startswith(f"/{name}/")}
            )
            for name in (INFERENCE, HEALTH)
        ]

    def _begin(self, path: str, headers: dict[bytes, bytes]) -> Call:
        """Start a `Call` that ends with the current task, and so counts against the limits until it is answered."""
        call, task = Call(self._front, headers.get(b"x-request-id", b"")), asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: call.end(path, "gRPC", path, is_timed=path in (_INFER, _STREAM)))
        if self._tracer and path not in _PUBLIC and (span := self._tracer.begin(call, headers)):
            task.add_done_callback(lambda _: span.end_grpc(path, _status_of(call).name))
        return call

    async def _guarded(self, path: str, work: _Work, _: object, context: Any) -> bytes | None:
        call = self._begin(path, headers := _headers(context))
        context.set_trailing_metadata((("x-request-id", call.id),))
        try:
            if path not in _PUBLIC:
                call.authenticate(headers)
            answer = await work(call, context)
        except grpc.aio.BaseError:  # Its client has gone.
            raise asyncio.CancelledError from None
        except Exception as error:
            _set_status(context, _noted(call, error))
            return None
        call.status = 200
        return answer

    async def _unary(self, method: Method, call: Call, context: Any) -> bytes:
        if len(data := await _read(context, self._settings.upload_timeout)) > SMALL_BYTES:
            raise RequestError("too_large", "this method's request may hold 1 MiB; send only names")
        fields = await method.run(call, decoded(method.request, data))
        return bytes(message(f"inference.{method.answer}")(**fields).SerializeToString())

    async def _infer(self, call: Call, context: Any) -> bytes:
        call.enter()
        async with self._reading_turn():
            data = await _read(context, self._settings.request_timeout)
        return bytes((await grpc_calls.infer(call, *grpc_calls.infer_request(data), len(data))).SerializeToString())

    @asynccontextmanager
    async def _reading_turn(self) -> AsyncIterator[None]:
        """Limit how many request messages are read at once.

        gRPC delivers a message only when it is whole, so its bytes cannot be counted as they arrive. A slow reader
        gives up its turn after a while and carries on, so that a stalled client blocks nobody.
        """
        await self._readers.acquire()
        turn = ExitStack()
        turn.callback(self._readers.release)
        with turn:
            turn.callback(asyncio.get_running_loop().call_later(_TURN_SECONDS, turn.close).cancel)
            yield

    async def _watch(self, call: Call, context: Any) -> None:
        name = decoded("HealthRequest", await _read(context, self._settings.upload_timeout)).service
        told, is_last = None, False
        while not is_last:
            is_last = self._stopping.is_set()
            if (status := grpc_calls.health(call.front, name)) != told:
                await context.write(message("inference.Health")(status=(told := status)).SerializeToString())
            await asyncio.sleep(0 if is_last else _POLL_SECONDS)

    async def _stream(self, requests: object, context: Any) -> None:
        """Serve a stream of inference requests.

        They run concurrently, so that they can share batches, and are answered in order.
        """
        if self._front.keys.identify(headers := _headers(context)) is None:
            await self._guarded(_STREAM, self._infer, requests, context)
            return
        answering: deque[asyncio.Task[None]] = deque()
        stopping, reading = asyncio.create_task(self._stopping.wait()), asyncio.create_task(context.read())
        try:
            # gRPC would send these with the first answer. If that one timed out, it could then send no status.
            await context.send_initial_metadata(())
            while not stopping.done():
                await asyncio.wait(
                    [reading, stopping, *([answering[0]] if answering else [])], return_when=asyncio.FIRST_COMPLETED
                )
                if reading.done():
                    if not isinstance(data := reading.result(), bytes):
                        break
                    before = answering[-1] if answering else None
                    answering.append(asyncio.create_task(self._answer_one(context, headers, data, before)))
                while answering and (answering[0].done() or len(answering) >= _STREAM_WINDOW):
                    await answering.popleft()
                if reading.done():
                    reading = asyncio.create_task(context.read())
            while answering:
                await answering.popleft()
            if stopping.done():
                context.set_code(grpc.StatusCode.UNAVAILABLE)
                context.set_details("the server is stopping; send what is unanswered on a new stream")
        except RequestError as refusal:
            _set_status(context, refusal)
        except grpc.aio.BaseError:  # Its client has gone.
            raise asyncio.CancelledError from None
        finally:
            for task in (stopping, reading, *answering):
                task.cancel()

    async def _answer_one(
        self, context: Any, headers: dict[bytes, bytes], data: bytes, before: asyncio.Task[None] | None
    ) -> None:
        """Answers one request of a stream after the one `before` it. Raises `RequestError` to end the stream."""
        call, answer, refusal = self._begin(_STREAM, headers), message("inference.StreamResponse")(), None
        try:
            call.authenticate(headers)  # The key may have been withdrawn since the stream began.
            request, last = grpc_calls.infer_request(data)
            answer.infer_response.id = request.id
            answer.infer_response.CopyFrom(await grpc_calls.infer(call, request, last, len(data)))
        except Exception as error:
            answer.error_message = (refusal := _noted(call, error)).detail
        # Triton's clients read until this is set, since its models may give several answers to one request.
        answer.infer_response.parameters["triton_final_response"].bool_param = True
        if before:
            await before
        if refusal and (refusal.code == "unauthorized" or headers.get(b"triton_grpc_error", b"").lower() == b"true"):
            raise RequestError(refusal.code, refusal.detail)
        try:
            async with asyncio.timeout(seconds := self._settings.request_timeout):
                await context.write(answer.SerializeToString())
        except TimeoutError:
            detail = (
                f"the client read no answer from this stream for {seconds:g} s; send what is unanswered on a new "
                "stream and read answers as they come, or raise --request-timeout"
            )
            raise _noted(call, RequestError("deadline_exceeded", detail)) from None
        call.status = call.status if call.error else 200


def _headers(context: Any) -> dict[bytes, bytes]:
    return {key.encode(): value.encode() for key, value in context.invocation_metadata() if isinstance(value, str)}


def _status_of(call: Call) -> grpc.StatusCode:
    """Return the gRPC status that a call has ended with."""
    if call.error:
        return _CODES.get(call.error[0], grpc.StatusCode.INVALID_ARGUMENT)
    return grpc.StatusCode.OK if call.status == 200 else grpc.StatusCode.CANCELLED


def _set_status(context: Any, refusal: RequestError) -> None:
    context.set_code(_CODES.get(refusal.code, grpc.StatusCode.INVALID_ARGUMENT))
    context.set_details(refusal.detail[:_DETAIL_CHARACTERS])


def _noted(call: Call, error: Exception) -> RequestError:
    refusal = call.refuse(error if isinstance(error, RequestError) else call.bug())
    # The frames hold the request's message, and the error would otherwise keep them until a collection.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    call.status = status_of(refusal.code, "oip")
    return refusal


async def _read(context: Any, seconds: float) -> bytes:
    try:
        async with asyncio.timeout(seconds):
            data = await context.read()
    except TimeoutError:
        detail = f"the request did not arrive within {seconds:g} s; send it again, or raise the server's timeouts"
        raise RequestError("upload_timeout", detail) from None
    if not isinstance(data, bytes):  # If the message was too large, gRPC has told the client so itself.
        raise RequestError("bad_request", "the call holds no message, or one over --max-body; send one within it")
    return data
