"""The way from a request to its results, which every protocol that takes image files shares."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from starlette.requests import Request

from tripod.api import answers
from tripod.api.body import parsed, read_body, while_client_waits
from tripod.api.uploads import Upload, find_images
from tripod.errors import RequestError
from tripod.serving.admission import Ticket
from tripod.serving.jobs import Answer
from tripod.serving.served import ServedModel
from tripod.serving.service import Result, Service


@dataclass(frozen=True, slots=True)
class Classified:
    model: ServedModel
    names: Sequence[str | None]
    results: Sequence[Result]
    is_large: bool


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def ticket_for(request: Request) -> Ticket:
    """The gate releases it, once the answer has been sent."""
    ticket = request.scope["tripod.ticket"] = Ticket(service_of(request).admission)
    return ticket


async def read_uploads(request: Request, ticket: Ticket, fields: Collection[str] = ()) -> list[Upload]:
    service = service_of(request)
    body = await read_body(request, service, ticket)
    content_type = request.headers.get("content-type", "")
    return await parsed(body, lambda: find_images(body, content_type, service.settings.max_images, fields))


async def classify_upload(
    request: Request, name: str | None, device: str | None, top_k: int, *, only_field: Collection[str] = ()
) -> Classified:
    """With `only_field`, the request must hold one image. Raises the first image's error if none succeeds."""
    service = service_of(request)
    service.model(name).pin(device)  # A mistake in the URL is refused before the upload.
    ticket = ticket_for(request)
    uploads = await read_uploads(request, ticket, only_field)
    if only_field and len(uploads) > 1:
        raise RequestError("bad_request", "this route takes one image; send several to /v1/classify")
    model = service.model(name)  # It may have been replaced meanwhile.
    answer_bytes = answers.held_bytes(len(uploads), model.prepared.classes, top_k)
    ticket.admit(len(uploads) * model.prepared.framing.size_bytes + answer_bytes)
    async with while_client_waits(request):
        results = await service.classify(model, [upload.data for upload in uploads], top_k, model.pin(device))
    errors = [result for result in results if isinstance(result, RequestError)]
    everything_failed = len(errors) == len(results)
    for error in errors[everything_failed:]:
        service.metrics.errors.labels(error.code).inc()
    if everything_failed:
        raise RequestError(errors[0].code, errors[0].detail)
    return Classified(model, [upload.name for upload in uploads], results, answer_bytes > answers.SMALL_BYTES)


def device_headers(found: Sequence[Answer]) -> dict[str, str]:
    """For protocols whose bodies have no place for the device."""
    return {
        "Tripod-Device": ",".join(dict.fromkeys(answer.device for answer in found)),
        "Tripod-Fallback": str(any(answer.fallback for answer in found)).lower(),
    }
