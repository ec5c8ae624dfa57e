"""Takes an HTTP request with image files from its upload to its results, for each protocol that accepts files."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request

from tripod.api import answers, reports, schemas
from tripod.api.body import CancelOnDisconnect, parsed, read_body
from tripod.api.calls import Call
from tripod.api.parameters import Parameters
from tripod.api.predictions import Recorder
from tripod.api.uploads import Body, find_images
from tripod.errors import RequestError
from tripod.images.sampling import SEVERAL_FRAMES
from tripod.inference.admission import Ticket
from tripod.inference.front import Front
from tripod.inference.heads import caveats, indices_of
from tripod.inference.output_options import OutputOptions, check_parts
from tripod.inference.request import Answer, Chunk, Upload
from tripod.inference.request import Request as Inference
from tripod.inference.sampler import sample
from tripod.supervisor.routes import ServedModel


@dataclass(frozen=True, slots=True)
class Classified:
    """The results of one request, for its protocol to render. `files` has all of each file's results."""

    model: ServedModel
    options: OutputOptions
    labels: Sequence[str]
    names: Sequence[str | None]
    files: Sequence[Chunk]
    warnings: Sequence[str]
    is_large: bool

    def rendered(self) -> Iterator[tuple[int, schemas.ImageResult]]:
        """Yield each result as `/v1/classify` gives it, after the place of its file in the request."""
        for place, chunk in enumerate(self.files):
            for result in reports.results(self.names[place], chunk, self.labels):
                yield place, result


def front_of(request: Request) -> Front:
    return call_of(request).front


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
    async with CancelOnDisconnect(request), front.holding(name, version, ticket) as model:
        call.model = model.name, model.version
        head = await front.head(model, options, ticket)
        start, end = model.prepared.embedding or (0, 0)
        values, top_k = (end - start, 0) if embed else (len(head.labels), options.top_k)
        answer_bytes = partial(answers.held_bytes, classes=values, top_k=top_k)
        asked = Inference(
            model=model,
            images=uploads,
            output=head.output,
            finish=head.finish,
            rank=head.rank,
            regions=options.regions,
            sampling=options.sampling,
            pin=model.pin(parameters.text("device")),
            answer_bytes=0 if options.sampling else answer_bytes(parts),
        )
        if options.sampling:
            files = await sample(front, asked, ticket, answer_bytes)
        else:
            found, each = await front.classify(asked, ticket), len(options.parts)
            files = [Chunk.of(found[start : start + each], options.regions) for start in range(0, parts, each)]
    results = [each.result for chunk in files for each in chunk.results]
    errors = [result for result in results if isinstance(result, RequestError)]
    everything_failed = len(errors) == len(results)
    for error in errors[everything_failed:]:
        front.metrics.error(error.code, call.model)
    if everything_failed:
        raise RequestError(errors[0].code, errors[0].detail)
    names, warnings = [upload.name for upload in uploads], [*parameters.warnings, *caveats(model, options)]
    for place, chunk in enumerate(files):
        warnings += (f"{names[place] or f'image {place + 1}'} {each}" for each in chunk.warnings)
    is_large = answer_bytes(len(results)) > answers.SMALL_BYTES
    done = Classified(model, options, head.labels, names, files, warnings, is_large)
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
    headers = {
        "Tripod-Device": ",".join(dict.fromkeys(answer.device for answer in found)),
        "Tripod-Fallback": str(any(answer.fallback for answer in found)).lower(),
        "Tripod-Version": model.version,
    }
    if any(answer.is_first_frame for answer in found):
        headers["Tripod-Warning"] = f"an image {SEVERAL_FRAMES} on /v1/classify"
    return headers
