"""Finds a running server's capacity: the highest request rate that it sustains within a limit on latency."""

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tripod import loop
from tripod.client import capacity
from tripod.client.capacity import Step
from tripod.client.endpoint import Endpoint
from tripod.client.load_generator import LoadGenerator
from tripod.config import Settings
from tripod.errors import RequestError, UserError
from tripod.images import files
from tripod.images.reading import read_file
from tripod.inference.output_options import OutputOptions
from tripod.jobs.remote import Server, remote_results

log = logging.getLogger(__name__)

_MOST_IMAGES, _MOST_BYTES = 256, 256 << 20
_MOST_SECONDS = 600
_FEWEST_REQUESTS = 20
_TRIAL_REQUESTS = 3


def load_test(
    settings: Settings, server: Server, arguments: Sequence[str], *, p99_ms: float, step_seconds: float
) -> dict[str, Any]:
    """Send the images that `arguments` name at rising rates. Returns the `steps` in order of rate, and the `capacity`.

    Raises `UserError` if the server cannot be used, or can classify none of the images.
    """
    if not 0 < p99_ms < math.inf:
        raise UserError(f"--p99 is {p99_ms:g}; give the longest acceptable latency in milliseconds, such as 200")
    if not 0 < step_seconds <= _MOST_SECONDS:
        raise UserError(f"--seconds is {step_seconds:g}; give each rate more than 0 and up to {_MOST_SECONDS} seconds")
    return loop.run(_load_test(settings, server, _read_images(arguments, settings.max_body), p99_ms, step_seconds))


def _read_images(arguments: Sequence[str], max_bytes: int) -> dict[str, bytes | RequestError]:
    """Read the first of the named images, as many as the limits allow, and return them by name."""
    names = [*dict.fromkeys(name for argument in arguments for name in files.expand(argument))]
    if not names:
        raise UserError("there is no image to send; name files or a folder of images like those that your users send")
    images: dict[str, bytes | RequestError] = {}
    size_bytes = 0
    for name in names[:_MOST_IMAGES]:
        images[name] = image = read_file(Path(name), max_bytes)
        size_bytes += len(image) if isinstance(image, bytes) else 0
        if size_bytes >= _MOST_BYTES:
            break
    if len(images) < len(names):
        log.info("Using the first %d of the %d images", len(images), len(names))
    return images


async def _usable_images(
    settings: Settings, server: Server, images: dict[str, bytes | RequestError]
) -> tuple[str, list[bytes]]:
    """Have each image classified once, which also loads the model. Returns its name, and the images that worked."""
    readable = {name: image for name, image in images.items() if isinstance(image, bytes)}
    problems = {name: image.detail for name, image in images.items() if isinstance(image, RequestError)}
    found = [each async for each in remote_results(settings, server, OutputOptions(), readable.values())]
    for name, (_, [result]) in zip(readable, found, strict=True):
        if "error" in result:
            problems[name] = result["error"]["detail"]
    if len(problems) == len(images):
        raise UserError("none of the images can be classified. {}: {}".format(*next(iter(problems.items()))))
    for name, detail in problems.items():
        log.warning("Leaving out %s: %s", name, detail)
    return found[-1][0]["model"], [image for name, image in readable.items() if name not in problems]


async def _first_rate(generator: LoadGenerator) -> float:
    """Return half the rate of a client that waits for each answer, which any server should sustain."""
    latencies = []
    for _ in range(_TRIAL_REQUESTS):
        timings = await generator.run(1, 1)
        if cause := next(iter(timings.errors), None):
            raise UserError(f"{generator.endpoint} failed a single request ({cause}); test it while it is idle")
        latencies += timings.latencies_seconds
    return capacity.rounded(0.5 / statistics.median(latencies))


async def _load_test(
    settings: Settings, server: Server, named: dict[str, bytes | RequestError], p99_ms: float, step_seconds: float
) -> dict[str, Any]:
    model, images = await _usable_images(settings, server, named)
    query = {"model": server.model, "version": server.version, "device": ",".join(server.devices)}
    endpoint = Endpoint.of(server.url, settings.key(), server.ca_file)
    generator = LoadGenerator(endpoint, {k: v for k, v in query.items() if v}, images, 2 * settings.request_timeout)
    steps: list[Step] = []
    answered_by: set[tuple[str, str]] = set()
    rate: float | None = await _first_rate(generator)
    while rate:
        timings = await generator.run(rate, max(_FEWEST_REQUESTS, round(rate * step_seconds)), p99_ms / 1000)
        steps.append(step := Step.of(rate, timings, p99_ms))
        answered_by |= timings.answered_by
        log.info("%g requests a second: %s", rate, step.verdict)
        rate = capacity.next_rate(steps)
    versions, failure = sorted({version for version, _ in answered_by}), capacity.lowest_failure(steps)
    if len(versions) > 1:
        log.warning("Versions %s of %s answered; choose one with --version", " and ".join(versions), model)
    if client_limit := failure.client_limit if failure else f"it sends at most {capacity.HIGHEST_RATE} a second":
        log.warning(
            "This client was the limit, since %s. The server may sustain more: run the test on a machine that does "
            "nothing else, or on several at once and add up their capacities",
            client_limit,
        )
    return {
        "model": model,
        "versions": versions,
        "devices": sorted({device for _, device in answered_by}),
        "images": len(images),
        "mean_image_bytes": round(statistics.mean(map(len, images))),
        "p99_limit_ms": p99_ms,
        "steps": [asdict(step) for step in sorted(steps, key=lambda step: step.rate)],
        "capacity": capacity.capacity(steps),
        "client_was_the_limit": bool(client_limit),
    }
