"""Takes an HTTP request with image files from its upload to its results, for each protocol that accepts files."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from starlette.requests import Request

from tripod.api import answers, reports, schemas
from tripod.api.body import parsed, read_body, while_client_waits
from tripod.api.calls import Call
from tripod.api.parameters import Parameters
from tripod.api.predictions import Recorder
from tripod.api.uploads import Body, find_images
from tripod.errors import RequestError
from tripod.inference.admission import Ticket
from tripod.inference.front import Front
from tripod.inference.heads import caveats, indices_of
from tripod.inference.output_options import OutputOptions, check_parts
from tripod.inference.request import Answer, Result, Upload
from tripod.inference.request import Request as Inference
from tripod.supervisor.routes import ServedModel


@dataclass(frozen=True, slots=True)
class Classified:
    """The results of one request, for its protocol to render."""

    model: ServedModel
    options: OutputOptions
    labels: Sequence[str]
    names: Sequence[str | None]
    results: Sequence[Result]
    warnings: Sequence[str]
    is_large: bool

    def rendered(self) -> Iterator[tuple[int, schemas.ImageResult]]:
        """Yield each result as `/v1/classify` gives it, after the place of its file in the request."""
        parts = zip(itertools.product(enumerate(self.names), self.options.parts), self.results, strict=True)
        return ((place, reports.result(name, each, self.labels, region)) for ((place, name), region), each in parts)


def front_of(request: Request) -> Front:
    front: Front = request.app.state.front
    return front


def call_of(request: Request) -> Call:
    call: Call = request.scope["tripod.call"]
    return call


async def read_uploads(request: Request, ticket: Ticket, fields: Collection[str] = ()) -> Body:
    front = front_of(request)
    body = await read_body(request, front, ticket)
    content_type = request.headers.get("content-type", "")
    return await parsed(len(body), lambda: find_images(body, content_type, front.settings.max_images, fields))


async def received(
    request: Request, parameters: Parameters, only_field: Collection[str] = ()
) -> tuple[Ticket, list[Upload], Parameters]:
    """Read a request's upload, and return its ticket, its files and its parameters.

    Mistakes in the URL are refused before the upload is read.
    """
    call = call_of(request)
    if loaded := call.select_model(parameters.text("model"), parameters.text("version")):
        loaded.pin(parameters.text("device"))
    parameters.output_options(front_of(request).settings.max_images)
    ticket = call.enter()
    uploads, in_body = await read_uploads(request, ticket, only_field)
    return ticket, uploads, parameters.with_body(in_body)


async def classify_upload(
    request: Request, parameters: Parameters, *, embed: bool = False, only_field: Collection[str] = ()
) -> Classified:
    """Read a request's images and classify them. Raises the first image's error if none succeeds.

    With `only_field`, the request must hold exactly one image.
    """
    front, call = front_of(request), call_of(request)
    ticket, uploads, parameters = await received(request, parameters, only_field)
    if only_field and len(uploads) > 1:
        raise RequestError("bad_request", "this route takes one image; send several to /v1/classify")
    options = parameters.output_options(front.settings.max_images, embed=embed)
    check_parts(parts := len(uploads) * len(options.parts), front.settings.max_images)
    name, version = call.permit(parameters.text("model")), parameters.text("version")
    async with while_client_waits(request), front.holding(name, version, ticket) as model:
        call.model = model.name, model.version
        head = await front.head(model, options, ticket)
        start, end = model.prepared.embedding or (0, 0)
        values, top_k = (end - start, 0) if embed else (len(head.labels), options.top_k)
        answer_bytes = answers.held_bytes(parts, values, top_k)
        asked = Inference(
            model=model,
            images=uploads,
            output=head.output,
            finish=head.finish,
            regions=options.regions,
            pin=model.pin(parameters.text("device")),
            answer_bytes=answer_bytes,
        )
        results = await front.classify(asked, ticket)
    errors = [result for result in results if isinstance(result, RequestError)]
    everything_failed = len(errors) == len(results)
    for error in errors[everything_failed:]:
        front.metrics.error(error.code, call.model)
    if everything_failed:
        raise RequestError(errors[0].code, errors[0].detail)
    names, warnings = [upload.name for upload in uploads], [*parameters.warnings, *caveats(model, options)]
    done = Classified(model, options, head.labels, names, results, warnings, answer_bytes > answers.SMALL_BYTES)
    if not embed:
        are_words = bool(options.classes and model.prepared.words)
        kept = indices_of(model, options.classes) if options.classes and not (are_words or options.top_k) else ()
        recorder = Recorder(call, model, head.labels, kept)
        recorder.count(results, are_own_labels=not are_words)
        if front.prediction_log:
            await recorder.log(uploads, done.rendered())
    return done


def device_headers(model: ServedModel, found: Sequence[Answer]) -> dict[str, str]:
    """Return headers that name the devices and the version, for protocols whose bodies have no place for them."""
    return {
        "Tripod-Device": ",".join(dict.fromkeys(answer.device for answer in found)),
        "Tripod-Fallback": str(any(answer.fallback for answer in found)).lower(),
        "Tripod-Version": model.version,
    }
