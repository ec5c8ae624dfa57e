"""The methods of the inference and health gRPC services. Each turns a request message into a response."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from tripod.api.body import parsed
from tripod.api.calls import Call
from tripod.api.oip import grpc_messages, service
from tripod.api.oip.statistics import statistics
from tripod.errors import RequestError
from tripod.inference.front import Front
from tripod.protos import message

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"


@dataclass(frozen=True, slots=True)
class Method:
    """One unary gRPC method, with the names of its request and response messages.

    `run` returns the fields of the response. A `public` method needs no API key.
    """

    request: str
    answer: str
    run: Callable[[Call, Any], Awaitable[Any]]
    public: bool = False


def decoded(kind: str, data: bytes) -> Any:
    try:
        return message(f"inference.{kind}").FromString(data)
    except DecodeError:
        raise RequestError("bad_request", "the message is not this method's; use the protocol's own .proto") from None


def infer_request(data: bytes) -> tuple[Any, list[memoryview]]:
    head, last = grpc_messages.split(data)
    return decoded("InferRequest", head), last


async def infer(call: Call, request: Any, last: list[memoryview], size_bytes: int) -> Any:
    name, version, most = request.model_name, request.model_version or None, call.front.settings.max_images
    call.select_model(name, version)
    call.enter().hold(size_bytes)
    done = await service.infer(
        call, name, version, lambda own: parsed(size_bytes, lambda: grpc_messages.parse(request, last, own, most))
    )
    return await grpc_messages.response(done)


def health(front: Front, name: str) -> str:
    if name not in ("", INFERENCE):
        return "SERVICE_UNKNOWN"
    return "SERVING" if front.is_ready else "NOT_SERVING"


async def _check(call: Call, request: Any) -> object:
    if (status := health(call.front, request.service)) == "SERVICE_UNKNOWN":
        raise RequestError("not_found", f"there is no such service; ask for none, or for {INFERENCE}")
    return {"status": status}


async def _live(call: Call, request: Any) -> object:
    return {"holds": True}


async def _ready(call: Call, request: Any) -> object:
    return {"holds": call.front.is_ready}


async def _model_ready(call: Call, request: Any) -> object:
    name = call.permit(request.name)
    try:
        service.check_ready(call.front, name, request.version)
    except RequestError:
        return {"holds": False}
    return {"holds": True}


async def _server(call: Call, request: Any) -> object:
    return service.server()


async def _metadata(call: Call, request: Any) -> object:
    return await service.metadata(call.front, call.permit(request.name), request.version or None)


async def _config(call: Call, request: Any) -> object:
    return {"config": await service.config(call.front, call.permit(request.name), request.version or None)}


async def _statistics(call: Call, request: Any) -> object:
    return await statistics(call, request.name, request.version)


async def _index(call: Call, request: Any) -> object:
    return {"models": await service.index(call, only_ready=request.ready)}


async def _load(call: Call, request: Any) -> object:
    service.refuse_overrides(len(request.parameters))
    await call.front.supervisor.load(call.permit_control(request.model_name), None)
    return {}


async def _unload(call: Call, request: Any) -> object:
    await call.front.supervisor.unload(call.permit_control(request.model_name))
    return {}


METHODS = {
    f"/{INFERENCE}/ServerLive": Method("Empty", "Verdict", _live, public=True),
    f"/{INFERENCE}/ServerReady": Method("Empty", "Verdict", _ready, public=True),
    f"/{INFERENCE}/ModelReady": Method("ModelReference", "Verdict", _model_ready),
    f"/{INFERENCE}/ServerMetadata": Method("Empty", "ServerMetadata", _server),
    f"/{INFERENCE}/ModelMetadata": Method("ModelReference", "ModelMetadata", _metadata),
    f"/{INFERENCE}/ModelConfig": Method("ModelReference", "ConfigAnswer", _config),
    f"/{INFERENCE}/ModelStatistics": Method("ModelReference", "Statistics", _statistics),
    f"/{INFERENCE}/RepositoryIndex": Method("IndexRequest", "Index", _index),
    f"/{INFERENCE}/RepositoryModelLoad": Method("ControlRequest", "Empty", _load),
    f"/{INFERENCE}/RepositoryModelUnload": Method("ControlRequest", "Empty", _unload),
    f"/{HEALTH}/Check": Method("HealthRequest", "Health", _check, public=True),
}
