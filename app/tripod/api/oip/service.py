"""The operations of the Open Inference Protocol, which its REST routes and its gRPC methods share."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version as installed
from threading import Lock

from cachetools import LRUCache, cached

from tripod.api import schemas
from tripod.api.calls import Call
from tripod.api.oip import outputs
from tripod.api.oip.interface import Interface, interface
from tripod.api.oip.tensors import ParsedRequest
from tripod.api.predictions import Recorder
from tripod.errors import RequestError
from tripod.inference.admission import Ticket
from tripod.inference.front import Front
from tripod.inference.output_options import OutputOptions
from tripod.inference.request import Answer, Request, Result, Tensor
from tripod.supervisor.routes import ServedModel, VersionRoute

_EXTENSIONS = [
    *("binary_tensor_data", "classification", "model_configuration", "model_repository", "parameters", "statistics")
]

_NO_OPTIONS = OutputOptions()
# A key stands for one import of a model, so the interface that belongs to a key never changes.
_known_interface = cached(LRUCache[str, Interface](64), key=lambda model: model.key, lock=Lock())(interface)


@dataclass(frozen=True, slots=True)
class Inferred:
    """The results of one request, for its transport to render."""

    model: ServedModel
    interface: Interface
    asked: ParsedRequest
    found: Sequence[Answer]

    @property
    def parameters(self) -> dict[str, str | bool]:
        devices = ",".join(dict.fromkeys(answer.device for answer in self.found))
        return {"device": devices, "fallback": any(answer.fallback for answer in self.found)}


def server() -> schemas.OipServer:
    return {"name": "tripod", "version": installed("tripod-server"), "extensions": _EXTENSIONS}


def check_ready(front: Front, name: str, version: str | None) -> None:
    """Raise `RequestError` unless the model would answer.

    A model on disk counts as ready, because clients wait for that before they send the request that would load it.
    """
    if not (route := front.routes.version(name, version)).answers:
        raise RequestError("no_device", route.reason or route.state)


async def metadata(front: Front, name: str, version: str | None) -> schemas.OipModel:
    own = interface(await front.described(name, version))
    return {
        "name": name,
        "versions": list(front.routes.model(name).versions),
        "platform": "tripod",
        "inputs": [{"name": own.input_names[0], "datatype": own.input_datatype, "shape": [*own.shown_input_shape]}],
        "outputs": [
            {"name": each.names[0], "datatype": each.datatype, "shape": [*each.shown_shape]} for each in own.outputs
        ],
    }


async def config(front: Front, name: str, version: str | None) -> schemas.OipConfig:
    model = await front.described(name, version)
    own, declared = interface(model), model.entry.signature.max_batch_size if model.entry.signature else None
    most = front.settings.max_images
    return {
        "name": name,
        "platform": "tripod",
        "max_batch_size": most if declared is None else min(declared, most),
        "input": [
            {
                "name": own.input_names[0],
                "data_type": f"TYPE_{own.input_datatype}",
                "format": f"FORMAT_{own.image.layout.upper()}",
                "dims": [*own.shown_input_shape[own.is_batched :]],
            }
        ],
        "output": [
            {
                "name": each.names[0],
                "data_type": f"TYPE_{each.datatype}",
                "dims": [*each.shown_shape[own.is_batched :]],
            }
            for each in own.outputs
        ],
    }


async def infer(
    call: Call, name: str, version: str | None, parse: Callable[[Interface], Awaitable[ParsedRequest]]
) -> Inferred:
    """Load the model if need be, parse the request for it, and run its images. One bad image fails the request."""
    front, ticket = call.front, call.enter()
    async with front.holding(call.permit(name), version, ticket) as model:
        call.model = model.name, model.version
        own = _known_interface(model)
        asked = await parse(own)
        answer_bytes, pin = outputs.held_bytes(own, asked), model.pin(asked.device)
        head = await front.head(model, _NO_OPTIONS, ticket, raw=True)
        request = Request(
            model=model, images=asked.images, output=head.output, finish=head.finish, pin=pin, answer_bytes=answer_bytes
        )
        if isinstance(first := asked.images[0], Tensor) and first.shape:
            results: Sequence[Result] = await _at_another_size(front, request, first.shape, ticket)
        else:
            results = await front.classify(request, ticket)
    for index, result in enumerate(results):
        if isinstance(result, RequestError):
            raise RequestError(result.code, f"image {index}: {result.detail}")
    found, recorder = [result for result in results if isinstance(result, Answer)], Recorder(call, model, head.labels)
    recorder.count(found)
    if front.prediction_log:
        await recorder.log_raw(asked.images, found)
    return Inferred(model, own, asked, found)


async def _at_another_size(front: Front, request: Request, shape: tuple[int, ...], ticket: Ticket) -> Sequence[Answer]:
    ticket.admit(request.answer_bytes + 4 * len(request.images) * math.prod(shape))
    async with front.deadline():
        answers = await front.other_sizes.run(request, shape)
    name, waits_seconds = request.model.name, [each.waited_seconds for each in answers]
    front.metrics.answered(name, answers[0].device, waits_seconds, fallback=answers[0].fallback)
    front.metrics.computed(name, request.model.version, answers)
    return answers


async def index(call: Call, *, only_ready: bool) -> list[schemas.OipIndexEntry]:
    """List every version that is served or, with model control, could be, of the models that the key may use."""
    front = call.front
    on_disk = await front.supervisor.available() if front.settings.allow_model_control else {}
    entries: dict[tuple[str, str], schemas.OipIndexEntry] = {
        (name, number): {"name": name, "version": number, "state": "UNAVAILABLE", "reason": "unloaded"}
        for name, numbers in on_disk.items()
        for number in numbers
    }
    for name, model in front.routes.models.items():
        entries |= {(name, number): _index_entry(each) for number, each in model.versions.items()}
    allowed = (each for each in entries.values() if call.key.allows(each["name"]))
    return [each for each in allowed if each["state"] == "READY" or not only_ready]


def _index_entry(route: VersionRoute) -> schemas.OipIndexEntry:
    return {
        "name": route.name,
        "version": route.version,
        "state": "READY" if route.state == "ready" else "LOADING" if route.state == "loading" else "UNAVAILABLE",
        "reason": route.reason or "",
    }


def refuse_overrides(parameters: object) -> None:
    if parameters:
        raise RequestError("bad_request", "no route takes a model's files or config; put them in the served folder")
