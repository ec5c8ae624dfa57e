"""Runs a job: sends its images through a model, here or on a server, and writes each result as it comes."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tripod import loop
from tripod.api import reports
from tripod.config import Settings
from tripod.errors import UserError
from tripod.inference.heads import caveats
from tripod.inference.methods import Results
from tripod.inference.output_options import OutputOptions
from tripod.inference.service import Service
from tripod.inference.stream import Image, Images, chunks_of, head_for
from tripod.jobs.inputs import NO_IMAGE, Input, Inputs
from tripod.jobs.layout import Format, Layout, part_fields
from tripod.jobs.origin import Origin, fingerprint
from tripod.jobs.remote import Server, remote_results
from tripod.jobs.results_file import Destination, destination
from tripod.jobs.resume import Progress
from tripod.jobs.writers import Heading, title_of
from tripod.progress import progress_bar
from tripod.supervisor.catalogue import only_entry

log = logging.getLogger(__name__)


class Answered(NamedTuple):
    """Consecutive results of one file, with the heading that names their model. A long video gives many of these."""

    heading: Heading
    results: Results
    warnings: Sequence[str] = ()
    is_last: bool = True


Answers = AsyncGenerator[Answered]


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """What `classify` and `embed` have in common. Without `output`, the results go to standard output.

    `before_writing` is given each image's name and results, so a row in the file shows that its step is done too.
    """

    settings: Settings
    options: OutputOptions
    inputs: Inputs
    output: Path | None
    output_format: Format
    resume: bool
    server: Server | None
    before_writing: Callable[[str, Results], None] | None = None

    @property
    def layout(self) -> Layout:
        return Layout(self.output_format, part_fields(self.options), self.options.embed)


@dataclass(frozen=True, slots=True, kw_only=True)
class Counts:
    """How many images a job has, and how many of them failed. Both include those of the run that it resumed."""

    images: int
    failures: int


def run(job: Job) -> Counts:
    """Run a job to its end. A bad image gets an error as its result, and the job goes on."""
    with destination(job.output, job.layout, job.inputs, resume=job.resume) as opened:
        failures = opened.progress.failures + loop.run(_run(job, opened))
    return Counts(images=job.inputs.count, failures=failures)


async def _run(job: Job, opened: Destination) -> int:
    """Write the results of the images that are left, and return how many of them failed."""
    layout, progress = job.layout, opened.progress
    under_way: deque[str] = deque()

    async def images(each: Input | None) -> AsyncIterator[Image]:
        while each:
            under_way.append(each.name)
            yield each.image
            each = await anext(left, None)

    async with aclosing(
        job.inputs.read(lambda name: layout.written(name) in progress.done, job.settings.max_body)
    ) as left:
        if first := await anext(left, None):
            async with aclosing(_answers(job, progress, images(first))) as answers:
                return await _write(job, answers, under_way, opened)
    if job.inputs.is_empty:
        raise UserError(NO_IMAGE)
    if not job.inputs.count:
        log.info("None of the images belongs to shard %s", job.inputs.shard)
    with opened.writing() as writer:
        writer.finish()
    return 0


async def _write(job: Job, answers: Answers, under_way: deque[str], opened: Destination) -> int:
    """Write each image's results under the next name in `under_way`, and return how many images failed."""
    failures, has_failed = 0, False
    # The first result comes before the bar and the heading, since loading has progress and errors of its own.
    answer = await anext(answers, None)
    title = "Embedding" if job.options.embed else "Classifying"
    with ExitStack() as stack, progress_bar(title, job.inputs.total) as advance:
        # The file is left as it is until there is a row for it, so a run that is refused before then changes nothing.
        writer = cache(lambda: stack.enter_context(opened.writing()))
        while answer:
            heading, results, warnings, is_last = answer
            name = under_way.popleft() if is_last else under_way[0]
            has_failed = has_failed or any("error" in each for each in results)
            if is_last:
                failures, has_failed = failures + has_failed, False
            for warning in warnings:
                log.warning("%s %s", name, warning)
            if job.before_writing:
                job.before_writing(name, results)
            for result in ({**each, "name": None if name == "-" else name} for each in results):
                if job.options.embed and "error" in result:
                    log.warning("Passing over %s: %s", title_of(result), result["error"]["detail"])
                else:
                    writer().write(heading, result)
            if opened.is_written:
                writer().flush()
            advance(job.inputs.count - len(under_way), job.inputs.total)
            answer = await anext(answers, None)
        if not (opened.is_written or opened.progress.done):
            raise UserError("no image could be embedded; see the reasons above")
        writer().finish()
    return failures


async def _answers(job: Job, progress: Progress, images: Images) -> Answers:
    """Yield the answers of the job's model, for as long as that is the model which wrote the file's earlier rows."""
    if job.server:
        version = job.server.version or (progress.origin and progress.origin.version) or None
        answers = _remote(job.settings, replace(job.server, version=version), job.options, images)
    else:
        answers = _local(job.settings, job.options, images, has_origin=bool(job.output) and job.layout.is_resumable)
    async with aclosing(answers):
        async for answer in answers:
            if difference := progress.difference_from(Origin.of(answer.heading), answer.results):
                raise UserError(
                    f"{job.output} holds another model's rows: {difference}; "
                    "go back to that model, or start a new file with another -o"
                )
            yield answer


async def _remote(settings: Settings, server: Server, options: OutputOptions, images: Images) -> Answers:
    async with aclosing(remote_results(settings, server, options, images)) as found:
        async for heading, results in found:
            yield Answered(heading, results)


async def _local(settings: Settings, options: OutputOptions, images: Images, *, has_origin: bool) -> Answers:
    """Run the model in this process. With `has_origin`, the heading includes the model's fingerprint."""
    async with Service(settings, [only_entry(settings)]) as front:
        model = front.pinned()
        head = await head_for(front, model, options)
        heading: Heading = {"model": model.name, "version": model.version}
        if has_origin:
            heading["fingerprint"] = await asyncio.to_thread(fingerprint, model.prepared, options)
        for warning in caveats(model, options):
            heading["warnings"] = [*heading.get("warnings", ()), warning]
            log.warning("%s", warning)
        async with aclosing(chunks_of(front, model, images, head, options)) as chunks:
            async for chunk in chunks:
                results = [*map(dict, reports.results(None, chunk, head.labels))]
                yield Answered(heading, results, chunk.warnings, chunk.is_last)
