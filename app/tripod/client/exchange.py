"""All that a client does for one call except its I/O: it builds requests, reads responses, splits and retries.

The logic is written as generators. They yield a request to send or a number of seconds to sleep, and are given the
response, so that one blocking loop and one asynchronous loop can both run them.
"""

import itertools
import logging
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import httpx
import orjson

from tripod.client import retries
from tripod.client.batches import BatchLimits, File, batched, size_of
from tripod.client.endpoint import Endpoint
from tripod.errors import RequestError, UserError
from tripod.inference.methods import Results
from tripod.inference.output_options import OutputOptions, listed_classes
from tripod.text import printable

log = logging.getLogger(__name__)

T = TypeVar("T")
Reply = httpx.Response | httpx.RequestError
Steps = Generator[httpx.Request | float, Any, T]
"""Yields a request and is sent its `Reply`, or yields seconds to sleep and is sent None."""

_PARTS_IN_REQUEST = 16
REQUESTS_AT_ONCE = 8
_MOST_HELD_BYTES = 128 << 20
_IMAGE_ERRORS = ("empty_image", "too_large", "not_an_image", "damaged_image", "inference_failed", "deadline_exceeded")
# `Classifier` raises `UserError` for a model that cannot be used, and `RequestError` for a bad argument.
_SETUP_ERRORS = ("unauthorized", "forbidden", "not_found", "model_not_found", "model_unavailable", "load_failed")


@dataclass(slots=True, kw_only=True)
class Target:
    """The server and the model that a client asks, and how long it keeps trying."""

    endpoint: Endpoint
    model: str | None = None
    version: str | None = None
    retry_seconds: float = 60
    outwaits_full_queue: bool = False
    """Whether a full queue is waited for however long that takes."""
    has_answered: bool = False
    """Until the server has answered once, a connection that cannot be made is taken for a wrong URL."""


class Exchange:
    """One call of `classify` or `embed`, over as many requests as its images need.

    All results come from one version of the model, which `heading` names once the first of them has come.
    `limits` are those of the batches to pass to `results`.
    """

    def __init__(self, target: Target, options: OutputOptions, device: str | None) -> None:
        if options.classes:
            listed_classes(options.classes)  # The server's refusal of too many would look like one of a large image.
        self._target, self._options, self._device = target, options, device
        # A file may have any number of tiles and frames, so a response could not be divided among several files.
        self.limits = BatchLimits(images=1 if options.sampling else max(1, _PARTS_IN_REQUEST // len(options.parts)))
        self._said: set[str] = set()
        self.heading: dict[str, Any] = {}

    @staticmethod
    def is_full(sizes_bytes: Sequence[int]) -> bool:
        """Return whether the batches that are under way, which have these sizes, leave no room for another."""
        return len(sizes_bytes) >= REQUESTS_AT_ONCE or sum(sizes_bytes) > _MOST_HELD_BYTES

    def results(self, files: Sequence[File]) -> Steps[list[Results]]:
        """Return the results of each file. Raises `UserError` or `RequestError` for a fault that is no one file's."""
        readable = [file for file in files if isinstance(file.content, bytes)]
        answered = iter((yield from self._in_batches(readable, self.limits, self._options)))
        found = []
        for file in files:
            parts = next(answered) if isinstance(file.content, bytes) else _failed(file.content, self._options)
            found.append([{**part, "name": file.path and str(file.path)} for part in parts])
        return found

    def _in_batches(self, files: Sequence[File], limits: BatchLimits, options: OutputOptions) -> Steps[list[Results]]:
        found: list[Results] = []
        for batch in batched(files, limits):
            found += yield from self._batch(batch, options)
        return found

    def _batch(self, files: Sequence[File], options: OutputOptions) -> Steps[list[Results]]:
        body = yield from self._of_one_version(files, options)
        if isinstance(body, RequestError):
            return (yield from self._after_refusal(files, options, body))
        results, each = body["results"], len(options.parts)
        if len(files) == 1:
            return [results]
        found = [results[start : start + each] for start in range(0, len(results), each)]
        for place, (file, parts) in enumerate(zip(files, found, strict=True)):
            if any(part.get("error", {}).get("code") == "no_device" for part in parts):  # Lost during the request.
                [found[place]] = yield from self._batch([file], options)
        return found

    def _after_refusal(
        self, files: Sequence[File], options: OutputOptions, error: RequestError
    ) -> Steps[list[Results]]:
        """Get each file's own result after a request failed whole, since the server then gives only one error."""
        is_outside = error.code == "bad_request" and error.detail.startswith("the region ")
        if error.code in _SETUP_ERRORS:
            raise UserError(f"{self._target.endpoint} refused: {error}")
        if not (is_outside or error.code in _IMAGE_ERRORS):
            raise error
        if len(files) > 1:
            if error.code not in ("too_large", "deadline_exceeded"):
                return (yield from self._in_batches(files, BatchLimits(images=1), options))
            if "--max-body" in error.detail and size_of(files):
                self.limits.size_bytes = min(self.limits.size_bytes, size_of(files) // 2)
            else:
                self.limits.images = min(self.limits.images, len(files) // 2)
            return (yield from self._in_batches(files, self.limits, options))
        if len(options.regions) < 2 or options.sampling or not (is_outside or "--max-images" in error.detail):
            return [_failed(error, options)]
        half = len(options.regions) // 2
        [first] = yield from self._batch(files, replace(options, regions=options.regions[:half]))
        [rest] = yield from self._batch(files, replace(options, regions=options.regions[half:]))
        return [first + rest]

    def _of_one_version(self, files: Sequence[File], options: OutputOptions) -> Steps[dict[str, Any] | RequestError]:
        """Return the body of an answer from the version that answered first. The server's default may change."""
        while True:
            asked = self.heading.get("version", self._target.version)
            body = yield from self._persist(self._request(files, options, asked))
            if isinstance(body, RequestError):
                return body
            heading: dict[str, Any] = {key: body[key] for key in ("model", "version", "warnings") if key in body}
            self.heading = self.heading or heading
            if body["version"] == self.heading["version"]:
                break
            if asked == self.heading["version"]:
                raise UserError(
                    f"{self._target.endpoint} changed from version {asked} of {body['model']} to {body['version']} "
                    "during the run; run it again"
                )
        if self._target.version not in (None, body["version"]):  # A server takes "1" to mean its default.
            raise UserError(
                f"{body['model']} has no version {self._target.version} on {self._target.endpoint}; "
                f"leave the version out for its default, which is {body['version']}"
            )
        for warning in body.get("warnings", ()):
            self._say(warning)
        return body

    def _request(self, files: Sequence[File], options: OutputOptions, version: str | None) -> httpx.Request:
        query: dict[str, Any] = {"model": self._target.model, "version": version, "device": self._device}
        query |= options.sampling.parameters()
        if not options.embed:
            query |= {"top_k": options.top_k, "min_score": options.min_score}
        return httpx.Request(
            "POST",
            f"{self._target.endpoint.url}/v1/{'embed' if options.embed else 'classify'}",
            params={key: value for key, value in query.items() if value is not None},
            headers=self._target.endpoint.headers,
            data={"classes": [*options.classes], "region": [*map(str, options.regions)]},  # Too many for a URL.
            files=[
                ("image", (printable(file.path.name) if file.path else "image", file.content))
                for file in files
                if isinstance(file.content, bytes)
            ],
        )

    def _persist(self, request: httpx.Request) -> Steps[dict[str, Any] | RequestError]:
        """Send a request until it gets a lasting answer, and return its body or the server's refusal.

        Raises the last failure if the next pause would end after the target's `retry_seconds`.
        """
        target, deadline = self._target, None
        for attempt in itertools.count():
            reply: Reply = yield request
            found, is_passing = self._read(reply)
            if isinstance(found, dict) or not is_passing:
                break
            pause = retries.pause_seconds(
                attempt, retries.asked_seconds(reply.headers) if isinstance(reply, httpx.Response) else 0
            )
            deadline = deadline or time.monotonic() + target.retry_seconds
            if isinstance(found, RequestError) and found.code == "queue_full" and target.outwaits_full_queue:
                self._say(f"{target.endpoint} is busy, so this waits for its turns")
                deadline = None
            elif time.monotonic() + pause > deadline:
                raise found
            yield pause
        if isinstance(found, UserError):
            raise found
        return found

    def _read(self, reply: Reply) -> tuple[dict[str, Any] | RequestError | UserError, bool]:
        """Return what a reply says, and whether it is a failure that may pass."""
        target = self._target
        if isinstance(reply, httpx.RequestError):
            # A server that refuses a large upload early can break the connection.
            was_there = target.has_answered or isinstance(reply, httpx.ReadError | httpx.WriteError)
            return target.endpoint.unreachable(reply), was_there
        body, status = _json_object(reply.content), reply.status_code
        if status == 200 and {"model", "version", "results"} <= body.keys():
            target.has_answered = True
            return body, False
        code = body["code"] if {"code", "detail", "status"} <= body.keys() else None
        is_passing = retries.is_passing(status, code, has_retry_after="retry-after" in reply.headers)
        if code:
            target.has_answered = True
            return RequestError(code, body["detail"]), is_passing
        if status == 413:
            detail = f"a proxy before {target.endpoint} refused the body as too large; raise its limit to --max-body"
            return RequestError("too_large", detail), False
        said = f"it said {status} {reply.reason_phrase}".rstrip()
        remedy = "check the URL, and that tripod serve is running behind it"
        return UserError(f"{target.endpoint} did not answer as Tripod does ({said}); {remedy}"), is_passing

    def _say(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)


def _json_object(content: bytes) -> dict[str, Any]:
    try:
        value = orjson.loads(content)
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


def _failed(error: RequestError, options: OutputOptions) -> Results:
    """Return the results of a file that failed whole: its error, once for each region unless it is sampled."""
    return [
        {"name": None, "error": {"code": error.code, "detail": error.detail}}
        | ({"region": list(region)} if region else {})
        for region in ([None] if options.sampling else options.parts)
    ]
